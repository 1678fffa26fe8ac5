// How long large results take on a slow link, beside the time that their bytes need, and what they cost other calls.
// `node bench/slow-link.mjs [Mbit/s]`
import { randomBytes } from 'node:crypto';
import { createRequire } from 'node:module';
import { prepare } from '../scripts/setup.mjs';
import { startProxy } from '../test/support/network/proxy.js';
import { startRedis } from '../test/support/servers/index.js';
import { now, sleep } from '../test/support/wait.js';
import { table } from './report/markdown.mjs';

const MEGABITS = Number(process.argv[2] ?? 20);
const LOADS = [
  { action: 'Save', calls: 1, keys: 1, size: 900_000 },
  { action: 'Replay', calls: 1, keys: 1, size: 900_000 },
  { action: 'Replay', calls: 300, keys: 1, size: 900_000 },
  { action: 'Save', calls: 10, keys: 10, size: 900_000 },
  { action: 'Replay', calls: 10, keys: 10, size: 900_000 },
  { action: 'Replay', calls: 100, keys: 100, size: 100_000 },
];

await prepare();
const { LockService } = createRequire(import.meta.url)('../dist/cjs/index.js');
const server = await startRedis();
const proxy = await startProxy(server);
const [slow, direct] = [proxy.url, server.url].map((redis) => new LockService({ redis }));
await Promise.all([slow, direct].map((locks) => locks.idempotent('warm-up', () => 0)));
proxy.limit(MEGABITS * 1e6);

/** Takes a lock again and again until `work` ends, and gives the longest that it took to get in. */
async function longestLockDuring(work) {
  let [longest, working] = [0, true];
  void work.finally(() => (working = false));
  while (working) {
    const start = now();
    await slow.withLock('bystander', () => (longest = Math.max(longest, now() - start)));
    await sleep(20);
  }
  return longest;
}

async function measure({ action, calls, keys, size }, number) {
  const value = randomBytes(size / 2).toString('hex');
  const callAll = (locks, length) =>
    Promise.allSettled(
      Array.from({ length }, (_, call) =>
        locks.idempotent(`${number}:${call % keys}`, () => value).then(() => {}),
      ),
    );
  if (action === 'Replay') await callAll(direct, keys);

  const [start, connections] = [now(), proxy.accepted];
  const work = callAll(slow, calls).then((outcomes) => ({ outcomes, took: now() - start }));
  const [{ outcomes, took }, longestLock] = await Promise.all([work, longestLockDuring(work)]);
  // A result is stored in base64, which adds a third.
  const needed = (((keys * size * 4) / 3) * 8) / (MEGABITS * 1000);
  const failed = outcomes.filter(({ status }) => status === 'rejected').length;
  const times = [needed, took, longestLock].map((ms) => `${Math.round(ms)} ms`);
  return [
    `${action} ${keys} × ${size / 1000} KB`,
    ...[calls, ...times, failed, proxy.accepted - connections].map(String),
    `${Math.round(process.resourceUsage().maxRSS / 1024)} MB`,
  ];
}

const rows = [];
for (const [number, load] of LOADS.entries()) rows.push(await measure(load, number));
const head = [
  `At ${MEGABITS} Mbit/s`,
  'Calls',
  'The bytes need',
  'Took',
  'Slowest other lock',
  'Failed',
  'New connections',
  'Most memory so far',
];
console.log(table(head, rows));
await Promise.all([slow.close(), direct.close()]);
await Promise.all([proxy.stop(), server.stop()]);
