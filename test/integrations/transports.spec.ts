import { ApolloDriver } from '@nestjs/apollo';
import { Controller, Injectable, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Args, GraphQLModule, Mutation, Query, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, MessagePattern, Payload, RpcException, Transport } from '@nestjs/microservices';
import { IoAdapter } from '@nestjs/platform-socket.io';
import { ConnectedSocket, MessageBody, SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { Locked, LockInterceptor, LockService, RateLimited } from 'nestjs-locked';
import { lastValueFrom } from 'rxjs';
import { io } from 'socket.io-client';
import {
  afterTest,
  complaints,
  eventually,
  failureOf,
  logger,
  moduleOf,
  startApp,
  useRedis,
} from '../nest/harness';
import { host, reservePort } from '../support/network/ports';

const redis = useRedis();
const busy = { code: 'LOCK_BUSY', message: 'Failed to acquire lock', retryAfter: expect.any(Number) };
const limited = { code: 'RATE_LIMITED', retryAfter: expect.any(Number) };

@Injectable()
class Ledger {
  @Locked('secret:7', { wait: 0 })
  async book() {
    return 'booked';
  }
}

describe('over a TCP microservice', () => {
  @Controller()
  class Orders {
    constructor(private readonly ledger: Ledger) {}
    @MessagePattern('pay')
    @Locked('secret:{payload.id}', { wait: 0 })
    async pay(@Payload() order: { id: number }) {
      return `paid ${order.id}`;
    }
    @Locked('secret:{payload.id}', { wait: 0 })
    @MessagePattern('refund')
    async refund(order: { id: number }) {
      return `refunded ${order.id}`;
    }
    @MessagePattern('sms')
    @RateLimited('secret', { limit: 1, per: '1h' })
    async sms() {
      return 'sent';
    }
    @MessagePattern('nested')
    @UseInterceptors(LockInterceptor)
    async nested() {
      return this.ledger.book();
    }
    @MessagePattern('own')
    @Locked('another')
    async own() {
      throw new RpcException('No such order');
    }
  }

  it('callers get results, and the code of each error without its key', async () => {
    const root = moduleOf({ lock: redis.options, controllers: [Orders], providers: [Ledger] });
    const { port, release } = await reservePort();
    afterTest(release);
    const options = { host, port };
    const app = await NestFactory.createMicroservice(root, { transport: Transport.TCP, options, logger });
    afterTest(() => app.close());
    await app.listen();
    const client = ClientProxyFactory.create({ transport: Transport.TCP, options });
    afterTest(() => client.close());
    const call = (pattern: string, payload = {}) => lastValueFrom(client.send(pattern, payload));

    await app.get(LockService).acquire('secret:7', { renew: false });
    expect([await call('pay', { id: 8 }), await call('refund', { id: 8 }), await call('sms')]).toEqual([
      'paid 8',
      'refunded 8',
      'sent',
    ]);
    const errors = await Promise.all(
      ['pay', 'refund', 'nested', 'sms'].map((name) => failureOf(call(name, { id: 7 }))),
    );
    expect(errors).toMatchObject([busy, busy, busy, limited]);
    expect(JSON.stringify(errors)).not.toContain('secret');
    expect((await failureOf(call('pay'))).message).toContain('payload.id');
    expect((await failureOf(call('own'))).message).toBe('No such order');
    expect(complaints()).toEqual([]);
  });
});

describe('over a Socket.IO gateway', () => {
  const paid: number[] = [];
  @WebSocketGateway()
  class Orders {
    connected = 0;
    handleConnection = () => this.connected++;
    handleDisconnect = () => this.connected--;
    @SubscribeMessage('pay')
    @Locked('secret:{payload.id}', { wait: 0 })
    async pay(@ConnectedSocket() _socket: unknown, @MessageBody() order: { id: number }) {
      return `paid ${order.id}`;
    }
    @Locked('secret:{payload.id}', { wait: '30s' })
    @SubscribeMessage('queue')
    async queue(_socket: unknown, order: { id: number }) {
      paid.push(order.id);
    }
    @SubscribeMessage('sms')
    @RateLimited('secret', { limit: 1, per: '1h' })
    async sms() {
      return 'sent';
    }
  }

  async function start() {
    const setup = (app) => app.useWebSocketAdapter(new IoAdapter(app));
    const started = await startApp({ lock: redis.options, providers: [Orders], setup });
    const socket = io(started.url, { transports: ['websocket'], reconnection: false });
    afterTest(() => socket.close());
    const failure = (event: string, payload: object) =>
      new Promise<any>((resolve) => socket.once('exception', resolve).emit(event, payload));
    return { ...started, socket, failure };
  }

  it('callers get results, and the code of each error without its key', async () => {
    const { socket, locks, failure } = await start();
    await locks.acquire('secret:7', { renew: false });
    expect(await socket.emitWithAck('pay', { id: 8 })).toBe('paid 8');
    expect(await socket.emitWithAck('sms', {})).toBe('sent');
    const errors = [await failure('pay', { id: 7 }), await failure('sms', {})];
    expect(errors).toMatchObject([busy, limited]);
    expect(JSON.stringify(errors)).not.toContain('secret');
    expect((await failure('pay', {})).message).toContain('payload.id');
    expect(complaints()).toEqual([]);
  });

  it('a queued message is still handled after its sender has gone, as it needs no answer', async () => {
    const { app, socket, locks, reaches } = await start();
    const held = await locks.acquire('secret:7');
    socket.emit('queue', { id: 7 });
    await reaches('secret:7', 1, 1);
    socket.close();
    await eventually(() => expect(app.get(Orders).connected).toBe(0));
    await held.release();
    await reaches('secret:7', 0);
    expect(paid).toEqual([7]);
  });
});

describe('over GraphQL', () => {
  @Resolver()
  class Orders {
    constructor(private readonly ledger: Ledger) {}
    @Mutation(() => String)
    @Locked('secret:{0}', { wait: 0 })
    async pay(@Args('id') id: number) {
      return `paid ${id}`;
    }
    @Locked('secret:{0}', { wait: 0 })
    @Mutation(() => String)
    async refund(@Args('id') id: number) {
      return `refunded ${id}`;
    }
    @Query(() => String)
    @RateLimited('secret', { limit: 1, per: '1h' })
    async sms() {
      return 'sent';
    }
    @Query(() => String)
    @UseInterceptors(LockInterceptor)
    bare() {
      return this.ledger.book();
    }
  }

  it('callers get results, and the code of each error in its extensions without its key', async () => {
    const { http, locks } = await startApp({
      lock: redis.options,
      imports: [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })],
      providers: [Orders, Ledger],
    });
    const call = async (query: string) => (await http.post('/graphql').send({ query }).expect(200)).body;
    await locks.acquire('secret:7', { renew: false });
    expect(await call('mutation { pay(id: 8) refund(id: 8) }')).toEqual({
      data: { pay: 'paid 8', refund: 'refunded 8' },
    });
    expect(await call('{ sms }')).toEqual({ data: { sms: 'sent' } });
    const queries = ['mutation { pay(id: 7) }', 'mutation { refund(id: 7) }', '{ bare }', '{ sms }'];
    const errors = (await Promise.all(queries.map(call))).map(({ errors }) => errors[0]);
    expect(errors.map(({ extensions, message }) => ({ ...extensions, message }))).toMatchObject([
      busy,
      busy,
      busy,
      limited,
    ]);
    expect(JSON.stringify(errors)).not.toContain('secret');
    expect(complaints()).toEqual([]);
  });
});
