import { ApolloDriver } from '@nestjs/apollo';
import { Controller, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, EventPattern, MessagePattern, Transport } from '@nestjs/microservices';
import { Locked, LockService, MemoryLockStore } from 'nestjs-locked';
import { concatMap, lastValueFrom } from 'rxjs';
import { afterTest, AppSpec, eventually, failureOf, logger, moduleOf, startApp } from '../../nest/harness';
import { host, reservePort } from '../../support/network/ports';

async function startMicroservice(spec: AppSpec) {
  const { port, release } = await reservePort();
  afterTest(release);
  const settings = { transport: Transport.TCP as const, options: { host, port } };
  const app = await NestFactory.createMicroservice(moduleOf(spec), { ...settings, logger });
  afterTest(() => app.close());
  await app.listen();
  const client = ClientProxyFactory.create(settings);
  afterTest(() => client.close());
  return { client, locks: app.get(LockService) };
}

it("@Locked on an @EventPattern handler outwaits the module's wait, since nobody can retry it", async () => {
  let handled = 0;
  @Controller()
  class Stock {
    @EventPattern('sold')
    @Locked('stock')
    async onSold() {
      handled++;
    }
  }
  const lock = { store: new MemoryLockStore(), wait: 0 };
  const { client, locks } = await startMicroservice({ lock, controllers: [Stock] });
  const held = await locks.acquire('stock');
  client.emit('sold', {});
  await eventually(async () => expect((await locks.inspect('stock')).waiting).toBe(1));
  await held.release();
  await eventually(() => expect(handled).toBe(1));
});

describe('a lock that is lost while an interceptor commits reaches the caller as LOCK_LOST', () => {
  let locks: LockService;
  async function slowCommit(value: unknown) {
    await locks.forceRelease('order');
    await eventually(async () => expect((await locks.inspect('order')).holders).toEqual([]));
    return value;
  }
  const committing = { intercept: (_, next) => next.handle().pipe(concatMap(slowCommit)) };

  it('of a microservice', async () => {
    @Controller()
    class Orders {
      @MessagePattern('pay')
      @UseInterceptors(committing)
      @Locked('order', { ttl: '1s' })
      async pay() {
        return 'paid';
      }
    }
    const started = await startMicroservice({ controllers: [Orders] });
    locks = started.locks;
    expect(await failureOf(lastValueFrom(started.client.send('pay', {})))).toMatchObject({
      code: 'LOCK_LOST',
    });
  });

  it('of a resolver', async () => {
    @Resolver()
    class Orders {
      @Query(() => String)
      @UseInterceptors(committing)
      @Locked('order', { ttl: '1s' })
      async pay() {
        return 'paid';
      }
    }
    const imports = [
      GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false }),
    ];
    const started = await startApp({ imports, providers: [Orders] });
    locks = started.locks;
    const { body } = await started.http.post('/graphql').send({ query: '{ pay }' });
    expect(body).toMatchObject({ data: null, errors: [{ extensions: { code: 'LOCK_LOST' } }] });
  });
});
