// Large results on a link that is slow, but works.
import { randomBytes } from 'node:crypto';
import { DEFAULTS, gate, range } from '../../support/deployment';
import { startProxy } from '../../support/network/proxy';
import { attempt, hold, outcome, until, World } from '../harness';

const KB = 1000;
const MBIT = 1e6;

/** These keep the process busy, so they run one at a time. */
function test(name: string, body: (world: World) => Promise<unknown>) {
  const world = new World('single');
  it(name, () => body(world).finally(() => world.end()));
}

const text = (bytes: number) => randomBytes(bytes / 2).toString('hex');
const stored = (key: string) => `lock:~locked:result:${key}`;
const ranAgain = () => 'ran again';

/** Service A behind a link of that speed, and service B straight on the server. */
async function behindLink(world: World, bitsPerSecond: number) {
  const server = await world.start();
  const proxy = world.own(await startProxy(server));
  const [a, b] = await Promise.all([
    world.service({ lockOptions: { redis: proxy.url } }, DEFAULTS),
    world.service(server, DEFAULTS),
  ]);
  await Promise.all([world.granting(a), world.granting(b)]);
  const traffic = { requests: 0, replies: 0 };
  proxy.tap(({ direction, data }) => void (traffic[direction] += data.length));
  proxy.limit(bitsPerSecond);
  const before = proxy.accepted;
  return { a, b, server, proxy, traffic, newConnections: () => proxy.accepted - before };
}

/** What the calls gave, each once, with 'the result' for a value that is too long to show. */
async function endings(calls: Promise<unknown>[], value: string) {
  const shown = (given: unknown) => (given === value ? 'the result' : String(given).slice(0, 20));
  const all = calls.map((call) => outcome(call.then(shown)));
  return [...new Set(await Promise.all(all))];
}

for (const [replays, bytes, speed] of [
  [100, 100 * KB, 100 * MBIT],
  [300, 900 * KB, Infinity],
]) {
  test(`${replays} replays of ${bytes / KB} KB all succeed, and share their download`, async (world) => {
    const { a, b, traffic, newConnections } = await behindLink(world, speed);
    const value = text(bytes);
    await b.idempotent('report', () => value);

    const calls = range(replays).map(() => a.idempotent('report', ranAgain));
    const others = Promise.all([a, b].map((locks, index) => attempt(locks, `other:${index}`)));

    expect(await endings(calls, value)).toEqual(['the result']);
    expect(await others).toEqual(['ran', 'ran']);
    expect(traffic.replies).toBeLessThan((replays * bytes) / 10);
    expect(newConnections()).toBe(0);
  });
}

for (const direction of ['requests', 'replies']) {
  const verb = direction === 'requests' ? 'saved' : 'replayed';

  test(`results that take seconds to be ${verb} hold up no other call, and cost no lock`, async (world) => {
    const { a, b, traffic, newConnections } = await behindLink(world, 20 * MBIT);
    const [value, keys] = [text(900 * KB), range(8).map((number) => `report:${number}`)];
    const [runner, replayer] = direction === 'requests' ? [a, b] : [b, a];
    const runs = () => keys.map((key) => runner.idempotent(key, () => value));
    const replays = () => keys.map((key) => replayer.idempotent(key, ranAgain, { wait: 0 }));
    await a.idempotent('small', () => 'paid');
    if (runner === b) await Promise.all(runs());
    const bystander = await hold(a, world.key, { ttl: '2s' });

    const slow = endings(runner === a ? runs() : replays(), value);
    await until(() => traffic[direction] > 500 * KB, 'the link to be full');
    const others = [await attempt(a, 'other'), await a.idempotent('small', ranAgain, { wait: 0 })];
    const sentByThen = traffic[direction];

    expect(await slow).toEqual(['the result']);
    expect(others).toEqual(['ran', 'paid']);
    expect(sentByThen).toBeLessThan(traffic[direction] / 2);
    // Base64 adds a third, and nothing was sent twice.
    expect(traffic[direction]).toBeLessThan(keys.length * 900 * KB * 1.4);
    expect([await bystander.finish(), newConnections()]).toEqual(['done', 0]);
    if (runner === a) expect(await endings(replays(), value)).toEqual(['the result']);
  });
}

test('a reply that trickles in is not taken for silence', async (world) => {
  const { a, proxy, newConnections } = await behindLink(world, Infinity);
  const value = text(22 * KB);
  await a.idempotent('report', () => value);
  proxy.limit(0.45 * MBIT, 'replies');

  expect(await endings([a.idempotent('report', ranAgain)], value)).toEqual(['the result']);
  expect(newConnections()).toBe(0);
});

test('a call whose download has stopped ends with 503', async (world) => {
  const { a, b, proxy, traffic } = await behindLink(world, 20 * MBIT);
  await b.idempotent('report', () => text(900 * KB));

  const replay = outcome(a.idempotent('report', ranAgain, { wait: 0 }));
  await until(() => traffic.replies > 100 * KB, 'the download to begin');
  proxy.blackhole();

  expect(await replay).toBe('LOCK_UNAVAILABLE');
});

test('a result that is replaced during its download is never mixed with, or given for, the new one', async (world) => {
  const { a, b, server, proxy } = await behindLink(world, 20 * MBIT);
  const [old, fresh] = [text(900 * KB), text(900 * KB)];
  await b.idempotent('report', () => old);
  await b.idempotent('next', () => fresh);

  const begun = proxy.when('requests', 'readPiece 32768', (link) => link.hold('requests'));
  const early = a.idempotent('report', ranAgain);
  await begun;
  await server.client.rename(stored('next'), stored('report'));
  const late = a.idempotent('report', ranAgain);
  proxy.heal();

  expect(await endings([early, late], fresh)).toEqual(['the result']);
});

test('half a result is no result, and a save that was cut off begins again', async (world) => {
  const { a, b, server, proxy, traffic } = await behindLink(world, 20 * MBIT);
  const value = text(900 * KB);

  const first = a.idempotent('report', () => value);
  await until(() => traffic.requests > 300 * KB, 'the save to begin');
  proxy.refuse();
  expect(await server.client.getrange(stored('report'), 0, 13)).toMatch(/^0+\d+!$/);
  expect(await outcome(b.idempotent('report', ranAgain, { wait: 0 }))).toBe('LOCK_BUSY');
  proxy.heal();

  expect(await endings([first, b.idempotent('report', ranAgain)], value)).toEqual(['the result']);
  const [length, memory] = [
    await server.client.strlen(stored('report')),
    await server.client.memory('USAGE', stored('report')),
  ];
  expect(memory).toBeLessThan(1.3 * length);
  expect(await server.client.ttl(stored('report'))).toBeGreaterThan(86_000);
});

test('a large result is saved in a full Redis, and over a provisional one', async (world) => {
  const { a, b, server } = await behindLink(world, 20 * MBIT);
  const value = text(900 * KB);
  const works = {
    full: () => server.client.config('SET', 'maxmemory', 1),
    // What a runner that has lost its lock leaves.
    provisional: () => server.client.set(stored('provisional'), `${Date.now() + 60_000}?run - AAAA`),
  };

  for (const key of ['provisional', 'full']) {
    const first = a.idempotent(key, () => works[key]().then(() => value));
    expect(await endings([first], value)).toEqual(['the result']);
    expect(await endings([b.idempotent(key, ranAgain)], value)).toEqual(['the result']);
  }
});

test('a small replay is sent without waiting for a queue of saves', async (world) => {
  const { a, proxy, traffic } = await behindLink(world, Infinity);
  await a.idempotent('tiny', () => 'first');
  const value = text(20 * KB);
  const [finish, count] = [gate(), 60];
  let started = 0;
  const work = async () => {
    started++;
    await finish.opened;
    return value;
  };
  const runs = range(count).map((index) => outcome(a.idempotent(`run:${index}`, work)));
  await until(() => started === count, 'every run to start');
  const before = traffic.requests;
  proxy.hold('requests');
  finish.open();
  await until(() => traffic.requests - before > 500 * KB, 'as many saves as may be on their way');

  const replay = outcome(a.idempotent('tiny', ranAgain));
  const sent = proxy.when('requests', stored('tiny')).then(() => 'sent');

  expect(await Promise.race([sent, replay])).toBe('sent');
  proxy.heal();
  expect(await replay).toBe('first');
  await Promise.all(runs);
});
