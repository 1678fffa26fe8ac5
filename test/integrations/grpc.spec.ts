import { join } from 'node:path';
import { credentials, loadPackageDefinition, status } from '@grpc/grpc-js';
import { loadSync } from '@grpc/proto-loader';
import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { GrpcMethod, Transport } from '@nestjs/microservices';
import { Locked, LockService, RateLimited } from 'nestjs-locked';
import { Observable, of } from 'rxjs';
import { afterTest, complaints, logger, moduleOf } from '../nest/harness';
import { host, reservePort } from '../support/network/ports';

const protoPath = join(__dirname, 'orders.proto');

@Controller()
class Orders {
  @GrpcMethod()
  @Locked('secret:{payload.id}', { wait: 0 })
  async pay(order: object) {
    return order;
  }
  @RateLimited('secret', { limit: 1, per: '1h' })
  @GrpcMethod()
  async sms(order: object) {
    return order;
  }
  @GrpcMethod()
  @Locked('secret:{payload.id}', { wait: 0 })
  watch(order: object): Observable<object> {
    return of(order);
  }
}

it("gRPC callers get each error's status, with our code in the metadata and without its key", async () => {
  const { port, release } = await reservePort();
  afterTest(release);
  const url = `${host}:${port}`;
  const options = { package: 'shop', protoPath, url };
  const root = moduleOf({ controllers: [Orders] });
  const app = await NestFactory.createMicroservice(root, { transport: Transport.GRPC, options, logger });
  afterTest(() => app.close());
  await app.listen();
  const { shop }: any = loadPackageDefinition(loadSync(protoPath));
  const client = new shop.Orders(url, credentials.createInsecure(), { 'grpc.enable_http_proxy': 0 });
  afterTest(() => client.close());

  function shown({ code, details, metadata }) {
    const { 'lock-code': ours, 'lock-retry-after': retryAfter } = metadata.getMap();
    expect(details).not.toContain('secret');
    return [status[code], ours, Number(retryAfter) > 0];
  }
  const call = (method: string, order: object) =>
    new Promise((resolve) => client[method](order, (error, value) => resolve(error ?? value))).then(
      (answer: any) => (answer.metadata ? shown(answer) : answer),
    );
  const locks = app.get(LockService);
  await locks.acquire('secret:7', { renew: false });

  expect([await call('pay', { id: 8 }), await call('sms', { id: 8 })]).toEqual([{ id: 8 }, { id: 8 }]);
  expect(await call('pay', { id: 7 })).toEqual(['ABORTED', 'LOCK_BUSY', true]);
  expect(await call('sms', { id: 8 })).toEqual(['RESOURCE_EXHAUSTED', 'RATE_LIMITED', true]);
  expect(await call('pay', {})).toEqual(['INVALID_ARGUMENT', 'BAD_REQUEST', false]);
  const streamed: any = await new Promise((resolve) => client.watch({ id: 7 }).on('error', resolve).resume());
  expect(shown(streamed)).toEqual(['ABORTED', 'LOCK_BUSY', true]);
  await locks.close();
  expect(await call('pay', { id: 8 })).toEqual(['UNAVAILABLE', 'LOCK_UNAVAILABLE', true]);
  expect(complaints()).toEqual([]);
});
