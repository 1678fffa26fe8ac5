import { once } from 'node:events';
import { Controller, Get } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { Locked, LockModule } from 'nestjs-locked';
import request from 'supertest';
import { startProxy } from '../../support/network/proxy';
import { startRedis } from '../../support/servers';

it('work that shutdown drained is answered, even under forceCloseConnections', async () => {
  const events = new EventTarget();
  const entered = once(events, 'entered');

  @Controller()
  class Orders {
    @Get()
    @Locked('order')
    async pay() {
      events.dispatchEvent(new Event('entered'));
      await once(events, 'closing');
      return 'paid';
    }

    onModuleDestroy() {
      events.dispatchEvent(new Event('closing'));
    }
  }

  const redis = await startRedis();
  const proxy = await startProxy(redis);
  try {
    const imports = [LockModule.forRoot({ redis: proxy.url })];
    const module = await Test.createTestingModule({ imports, controllers: [Orders] }).compile();
    const app = module.createNestApplication({ forceCloseConnections: true });
    await app.listen(0, '127.0.0.1');
    const answer = request(await app.getUrl())
      .get('/')
      .then(({ text }) => text, String);
    await entered;
    // The response waits for the release, so a slow reply widens the gap in which Nest could close the socket.
    proxy.delay(100, 'replies');
    await app.close();
    expect(await answer).toBe('paid');
  } finally {
    await proxy.stop();
    await redis.stop();
  }
});
