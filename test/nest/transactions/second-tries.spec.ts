// Code around a method that tries its idempotency key again, while a duplicate is waiting.
import { Injectable } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { around } from '../around';
import { eventually, gate, startApp, useRedis } from '../harness';

const redis = useRedis();

it('a decorator can fall back to another method with the same key', async () => {
  const [failed, mayFallBack] = [gate(), gate()];
  async function fallBack() {
    failed.open();
    await mayFallBack;
    return app.get(Payments).viaSecondProvider();
  }
  @Injectable()
  class Payments {
    @around((proceed) => proceed().catch(fallBack))
    @Idempotent('pay')
    async viaFirstProvider() {
      throw new Error('The provider is down');
    }

    @Idempotent('pay', { wait: 0 })
    async viaSecondProvider() {
      return 'paid';
    }
  }
  const { app, locks } = await startApp({ providers: [Payments], lock: redis.options });

  const first = app.get(Payments).viaFirstProvider();
  await failed;
  const duplicate = locks.idempotent('pay', () => 'paid twice');
  await eventually(async () => expect((await locks.inspect('idempotent:pay')).waiting).toBe(1));
  mayFallBack.open();

  expect(await Promise.all([first, duplicate])).toEqual(['paid', 'paid']);
});
