// What support staff do with results: look them up and clear them.
import { Readable } from 'node:stream';
import { Controller, Post, UseGuards } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { startApp, useRedis } from '../harness';
import { signIn } from './helpers';

const redis = useRedis();

let runs: number;
beforeEach(() => void (runs = 0));

@Controller()
@UseGuards(signIn)
class Payments {
  @Post()
  @Idempotent('pay:{user.id}:{header.idempotency-key}', { keep: '1h' })
  async pay() {
    return { card: 'secret', run: ++runs };
  }
}

async function start() {
  const { http, locks } = await startApp({ lock: redis.options, controllers: [Payments] });
  return {
    locks,
    pay: async (user: string, key: string) =>
      (await http.post('/').set({ Authorization: user, 'Idempotency-Key': key })).body.run,
    list: (prefix?: string) => Readable.from(locks.listResults(prefix)).toArray(),
  };
}

it("a route's result is listed under the key that its template spells, with its status and no body", async () => {
  const { pay, list } = await start();
  await pay('ann', 'k1');
  await pay('anna', 'k1');
  const results = await list('pay:ann:');
  expect(results).toEqual([
    { key: 'pay:ann:k1', expiresIn: expect.any(Number), size: expect.any(Number), status: 201 },
  ]);
  expect(results[0].expiresIn / 3_600_000).toBeCloseTo(1, 1);
});

it('a result is forgotten by that key, and its request then runs again', async () => {
  const { pay, locks } = await start();
  expect([await pay('ann', 'k1'), await pay('ann', 'k10')]).toEqual([1, 2]);
  expect([await locks.forgetResult('pay:ann:k1'), await locks.forgetResult('pay:ann:k1')]).toEqual([
    true,
    false,
  ]);
  expect([await pay('ann', 'k1'), await pay('ann', 'k10')]).toEqual([3, 2]);
});

it('every listed key can be forgotten, whatever a client has put in it', async () => {
  const { pay, list, locks } = await start();
  const keys = ['a:b', '*', '[a]', 'a\\b', '{x}', 'a b', 'k#1', 'k~3,1', 'x'.repeat(255)];
  for (const key of keys) await pay('ann', key);
  await pay('bob', 'k');
  const listed = (await list('pay:ann:')).map(({ key }) => key);
  expect(listed.sort()).toEqual(keys.map((key) => `pay:ann:${key}`).sort());
  for (const key of listed) expect(await locks.forgetResult(key)).toBe(true);
  expect(await list()).toMatchObject([{ key: 'pay:bob:k' }]);
});
