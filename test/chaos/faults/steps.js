// What the faults of Redis are made of.
const { now, sleep } = require('../../support/wait');
const { lockKey, STATE_KEYS, TTL } = require('../workload');

const REDIS_KEYS = Object.values(STATE_KEYS);

/** Holders stay at work until the quiet period is over, so that one whom Redis forgot would be overlapped. */
const AFTER_RESTART = TTL + 1000;
const AFTER_FAILOVER = TTL + 3500;
const HEAD_START = 600;

const each = (items, act) => Promise.all(items.map(act));
const target = ({ topology, key }) => topology.primaryOf(lockKey(key));

/** Records that `server`, or else every one, is about to lose its counts and marks. Gives a function that ends the span. */
async function losing({ topology, history }, server) {
  const homes = server && topology.primaryOf && (await each(REDIS_KEYS, (key) => topology.primaryOf(key)));
  const keys = REDIS_KEYS.filter((_, index) => !homes || homes[index] === server);
  const loss = { keys, from: now(), to: Infinity };
  history.losses.push(loss);
  return () => void (loss.to = now());
}

async function restart(scene, servers, { snapshot = false, downFor = 0 } = {}) {
  const lost = await losing(scene, servers[0]);
  await each(servers, (server) => server.kill());
  // The holder is the last to get back in, so that the others have the chance to overtake it.
  const barriers = servers.map((server) =>
    scene.worker.route.to(scene.topology.endpoint ?? server).tap(({ link }) => link.cut()),
  );
  await sleep(downFor);
  await each(servers, (server) => server.start({ snapshot }));
  lost();
  await sleep(HEAD_START);
  for (const lift of barriers) lift();
  await sleep(AFTER_RESTART - HEAD_START);
}

async function pause(servers, length) {
  for (const server of servers) server.pause();
  await sleep(length);
  for (const server of servers) server.resume();
}

async function takeDown(servers, length) {
  await each(servers, (server) => server.kill());
  await sleep(length);
  await each(servers, (server) => server.start());
}

module.exports = {
  AFTER_FAILOVER,
  AFTER_RESTART,
  each,
  HEAD_START,
  losing,
  pause,
  REDIS_KEYS,
  restart,
  takeDown,
  target,
};
