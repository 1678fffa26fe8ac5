// What a promoted replica lacks is put back by the instances that ran the work, unless it was meant to be gone.
import type { LockService } from 'nestjs-locked';
import { startProxy } from '../../support/network/proxy';
import { synced } from '../../support/servers';
import { addressOf, commandLine } from '../../recovery/command-line';
import { keptOut, newsSpread } from '../../recovery/losses';
import { outcome, PATIENT, scenario, until, World } from '../harness';

/** A and B use a primary at one address. `depose` promotes its replica, and `move` gives a service on that one. */
async function behindAddress(world: World, { rights = '&*', ...defaults }: any = {}) {
  const { primary, replica } = await world.start({ config: { user: `app on >secret ~* ${rights} +@all` } });
  const address = world.own(await startProxy(primary));
  const redis = address.url.replace('//', '//app:secret@');
  const start = () => world.service({ lockOptions: { redis } }, defaults);
  const [a, b] = await Promise.all([start(), start()]);
  await Promise.all([world.granting(a), world.granting(b)]);
  async function depose() {
    await synced(replica, primary);
    await replica.client.replicaof('NO', 'ONE');
    await until(async () => (await primary.info()).connected_slaves === '0', 'the replica to leave');
    await newsSpread();
  }
  function move() {
    address.target = replica.port;
    return world.service(replica);
  }
  return { a, b, address, primary, replica, depose, move };
}

/** Only A has the result of 'pay', and cannot reach the new primary until `address.heal()`. `other` is on that one. */
async function beforePutBack(world: World, ttl: string) {
  const { a, b, address, replica, depose } = await behindAddress(world, { ttl });
  await b.close();
  await depose();
  await a.idempotent('pay', () => 'first');
  address.refuse();
  address.target = replica.port;
  address.cut();
  return { address, replica, other: await world.service(replica) };
}

scenario('results that a former primary took are put back on the new one', ['replicated'], async (world) => {
  const { a, depose, move } = await behindAddress(world);
  await depose();
  const results = { small: 'first', large: 'x'.repeat(200_000), forgotten: 'first' };
  for (const [key, value] of Object.entries(results)) await a.idempotent(key, () => value);
  await a.forgetResult('forgotten');

  const locks = await move();

  const again = (key: string) => locks.idempotent(key, () => 'second');
  expect(await again('small')).toBe(results.small);
  expect(await again('large')).toBe(results.large);
  expect(await again('forgotten')).toBe('second');
});

scenario('a result that another instance has forgotten is not put back', ['replicated'], async (world) => {
  const { a, b, depose, move } = await behindAddress(world);
  await depose();
  await a.idempotent('pay: ann', () => 'first');
  expect(await b.forgetResult('pay: ann')).toBe(true);
  await newsSpread();

  expect(await (await move()).idempotent('pay: ann', () => 'second')).toBe('second');
});

scenario('a result is put back over any of the runs forgotten before it', ['replicated'], async (world) => {
  const { a, b, depose, move } = await behindAddress(world);
  const keys = ['replica has the result', 'replica has its trace'];
  for (const key of keys) await a.idempotent(key, () => 'first');
  await a.forgetResult(keys[1]);
  await depose();
  await a.forgetResult(keys[0]);
  for (const key of keys) {
    await b.idempotent(key, () => 'second');
    await b.forgetResult(key);
    await b.idempotent(key, () => 'third');
  }

  await move();

  for (const key of keys) expect(await b.idempotent(key, () => 'fourth', { wait: PATIENT })).toBe('third');
});

scenario(
  'a result that is forgotten before it has been put back stays gone',
  ['replicated'],
  async (world) => {
    const { address, other } = await beforePutBack(world, '20s');

    const forgotten = other.forgetResult('pay');
    await keptOut(world, other);
    address.heal();

    expect(await forgotten).toBe(true);
    expect(await other.idempotent('pay', () => 'second')).toBe('second');
  },
);

scenario('nobody is told that a result is gone while it may be put back', ['replicated'], async (world) => {
  const { address, replica, other } = await beforePutBack(world, '30s');
  await keptOut(world, other);

  const refusal = { code: 1, out: '', err: expect.stringContaining('lost data just now') };
  const [listed, ...commands] = await Promise.all([
    outcome(other.listResults()[Symbol.asyncIterator]().next()),
    ...[['forget', 'pay'], ['results'], ['release', 'pay']].map((args) =>
      commandLine(...args, ...addressOf(replica)),
    ),
  ]);
  expect([listed, ...commands]).toEqual(['LOCK_UNAVAILABLE', refusal, refusal, refusal]);

  address.heal();
  await world.granting(other);
  expect(await commandLine('forget', 'pay', ...addressOf(replica))).toMatchObject({ code: 0 });
});

scenario('a result that only the former primary has forgotten stays gone', ['replicated'], async (world) => {
  const { a, b, primary, replica, depose, move } = await behindAddress(world);
  const large = 'x'.repeat(200_000);
  for (const key of ['gone', 'again', 'large']) await a.idempotent(key, () => 'forgotten');
  await depose();
  // As the command line does, it leaves before the failover is noticed.
  const operator = await world.service(primary);
  for (const key of ['gone', 'again', 'large']) await operator.forgetResult(key);
  await operator.close();
  await b.idempotent('again', () => 'second');
  await b.idempotent('large', () => large);
  await newsSpread();

  const locks = await move();

  await until(
    async () => (await replica.client.get('lock:~locked:result:gone')).startsWith('0-'),
    'the erasure',
  );
  await world.granting(locks);
  const duplicate = (key: string) => locks.idempotent(key, () => 'new', { wait: PATIENT });
  expect([await duplicate('gone'), await duplicate('again')]).toEqual(['new', 'second']);
  expect((await duplicate('large')) === large).toBe(true);
});

scenario('the run that follows a forgotten one is put back', ['replicated'], async (world) => {
  const { a, b, depose, move } = await behindAddress(world);
  await a.idempotent('pay', () => 'forgotten');
  await b.forgetResult('pay');
  await depose();
  await b.idempotent('pay', () => 'second');

  expect(await (await move()).idempotent('pay', () => 'third')).toBe('second');
});

async function runMany(locks: LockService, count: number, bytes: number) {
  for (let number = 0; number < count; number++)
    await locks.idempotent(`old:${number}`, () => 'x'.repeat(bytes));
}

scenario(
  'a duplicate waits until a slow link has brought every result back',
  ['replicated'],
  async (world) => {
    const { a, address, depose, move } = await behindAddress(world, { ttl: '20s' });
    await depose();
    await runMany(a, 250, 20_000);
    // The newest go first, so the oldest arrives after about seven seconds.
    address.limit(8_000_000);

    const work = jest.fn();
    await (await move()).idempotent('old:0', work, { wait: PATIENT });

    expect(work).not.toHaveBeenCalled();
  },
);

scenario(
  'a stall does not end the quiet period before every result is back',
  ['replicated'],
  async (world) => {
    const { a, address, replica, depose, move } = await behindAddress(world, { ttl: '20s' });
    await depose();
    await runMany(a, 150, 20_000);
    address.limit(8_000_000);
    const moved = move();
    await until(() => replica.client.exists('lock:~locked:result:old:149'), 'the first result to be back');
    await replica.client.client('PAUSE', 2500);

    const work = jest.fn();
    await (await moved).idempotent('old:0', work, { wait: PATIENT });

    expect(work).not.toHaveBeenCalled();
  },
);

scenario('results that the new primary has are not sent again', ['replicated'], async (world) => {
  const { a, replica, depose, move } = await behindAddress(world);
  await runMany(a, 100, 20_000);
  await depose();
  const received = async () => Number((await replica.info()).total_net_input_bytes);
  const before = await received();

  await world.granting(await move());

  expect((await received()) - before).toBeLessThan(1_000_000);
});

scenario('without channels, a forgotten result does not beat the next one', ['replicated'], async (world) => {
  const { a, b, depose, move } = await behindAddress(world, { rights: 'resetchannels' });
  await depose();
  // Whichever instance reaches the new primary first has one of the two forgotten results.
  const runs = Object.entries({ one: [a, b], other: [b, a] });
  for (const [key, [first]] of runs) await first.idempotent(key, () => 'forgotten');
  await newsSpread();
  for (const [key, [, second]] of runs) {
    await second.forgetResult(key);
    await second.idempotent(key, () => 'second');
  }

  const locks = await move();

  for (const [key] of runs) expect(await locks.idempotent(key, () => 'third')).toBe('second');
});

scenario('results that were flushed are not put back, then or later', ['replicated'], async (world) => {
  const { a, primary, depose, move } = await behindAddress(world);
  for (const key of ['then', 'later']) await a.idempotent(key, () => 'first');

  await primary.client.flushall();
  await world.granting(a);
  expect(await a.idempotent('then', () => 'second')).toBe('second');

  await depose();
  expect(await (await move()).idempotent('later', () => 'second')).toBe('second');
});

scenario(
  'a runner that lost its lock does not replace a result that was put back',
  ['replicated'],
  async (world) => {
    const { a, b, primary, replica, depose, move } = await behindAddress(world);
    const route = world.own(await startProxy(primary));
    const slow = await world.service({ lockOptions: { redis: route.url } });
    let finish: (value: string) => void;
    const staleRun = outcome(slow.idempotent('pay', () => new Promise((resolve) => (finish = resolve))));
    await until(() => finish, 'the work to start');
    route.refuse();
    route.cut();
    await depose();
    expect(await a.idempotent('pay', () => 'given', { wait: PATIENT })).toBe('given');
    expect(await b.idempotent('pay', () => 'never')).toBe('given');
    await newsSpread();
    finish('stale');
    expect(await staleRun).toBe('LOCK_LOST');

    const moved = move();
    await until(() => replica.client.exists('lock:~locked:result:pay'), 'the result to be put back');
    route.target = replica.port;
    route.heal();

    expect(await (await moved).idempotent('pay', () => 'never', { wait: PATIENT })).toBe('given');
  },
);
