import { Controller, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { startApp, useRedis } from '../nest/harness';
import { launch, main, run } from '../recovery/command-line';

const redis = useRedis();

const cli = (...args: string[]) =>
  run([...args, '--url', redis.server.url, '--prefix', redis.options.prefix]);

let runs: number;

@Controller()
class Payments {
  @Post()
  @Idempotent('pay:{header.x-user}:{header.idempotency-key}')
  async pay() {
    return { card: 'secret', run: ++runs };
  }
}

async function start() {
  runs = 0;
  const lock = { ...redis.options, encryptionKeys: ['a key that the command line never has'] };
  const { http, locks } = await startApp({ lock, controllers: [Payments] });
  const pay = async (user: string) =>
    (await http.post('/').set({ 'x-user': user, 'Idempotency-Key': 'k1' })).body.run;
  await pay('ann');
  await pay('bob');
  return { pay, locks };
}

it('`results` lists keys, statuses and time left, and no body, without KEYS', async () => {
  const { locks } = await start();
  await locks.idempotent('fill:\u001b[2J', () => 'secret');
  const [all, data, none] = await Promise.all([
    cli('results'),
    cli('results', 'pay:ann:', '--json'),
    cli('results', 'refund:', '--json'),
  ]);
  expect(all.out.trimEnd().split('\n')).toHaveLength(4);
  expect(all.out).toMatch(/^pay:ann:k1 .*201|201 .* pay:ann:k1$/m);
  for (const hidden of ['secret', '\u001b']) expect(all.out).not.toContain(hidden);
  expect(JSON.parse(data.out)).toEqual([
    { key: 'pay:ann:k1', status: 201, size: expect.any(Number), expiresIn: expect.any(Number) },
  ]);
  expect([none.code, JSON.parse(none.out)]).toEqual([0, []]);
  expect(await redis.server.info('commandstats')).not.toHaveProperty('cmdstat_keys');
});

it('`results` ends quietly when its reader has had enough, as `head` does', async () => {
  const { locks } = await start();
  await Promise.all(Array.from({ length: 300 }, (_, n) => locks.idempotent(`${n}`.padEnd(900), () => n)));
  const args = [main, 'results', '--url', redis.server.url, '--prefix', redis.options.prefix];
  const { child, ended } = launch(process.execPath, args);
  child.stdout.once('data', () => child.stdout.destroy());
  expect(await ended).toMatchObject({ code: 0, err: '' });
});

it('`forget` lets one request run again, and fails if there is no such result', async () => {
  const { pay } = await start();
  expect(await cli('forget', 'pay:ann:k1')).toMatchObject({
    code: 0,
    out: expect.stringContaining('pay:ann:k1'),
  });
  const [again, bare] = await Promise.all([cli('forget', 'pay:ann:k1', '--json'), cli('forget')]);
  expect([again.code, JSON.parse(again.out)]).toEqual([1, { key: 'pay:ann:k1', forgotten: false }]);
  expect([bare.code, bare.err]).toEqual([1, expect.stringContaining('takes one key')]);
  expect([await pay('ann'), await pay('bob')]).toEqual([3, 2]);
});

it('`show` points to the result that a key names, and to no other', async () => {
  await start();
  const [named, other] = await Promise.all([cli('show', 'pay:ann:k1'), cli('show', 'pay:ann:k')]);
  expect([/result/.test(named.out), /result/.test(other.out)]).toEqual([true, false]);
});
