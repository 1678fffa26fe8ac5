// Faults of one application instance, each aimed at a worker that is at work under a lock. Each fault takes the
// round's scene, and resolves when it is over.
const { now, sleep } = require('../../support/wait');

async function cutOff({ worker, length }, begin, end) {
  begin(worker.route);
  await sleep(length);
  end?.(worker.route);
  worker.route.heal();
}

/** One that is kept at work can close only after the round. */
async function relieve({ fleet, random, length, aftermath }, leaver) {
  const soon = () => sleep(random.between(0, length / 4));
  const left = soon().then(() => fleet.leave(leaver));
  aftermath.push(left);
  await Promise.all([soon().then(() => fleet.join(leaver)), sleep(length)]);
}

const CLIENT_FAULTS = {
  'partition a holder': (scene) =>
    cutOff(
      scene,
      (route) => route.blackhole(),
      (route) => route.cut(),
    ),

  'deliver its packets late': (scene) => cutOff(scene, (route) => route.blackhole()),

  'deliver its replies late': (scene) => cutOff(scene, (route) => route.hold('replies')),

  async 'slow its network'({ worker, random, length }) {
    worker.route.delay(random.between(100, 700));
    await sleep(length);
    worker.route.heal();
  },

  /** Large results then take half a second each. */
  async 'narrow every link to 20 Mbit/s'({ fleet, length }) {
    for (const { route } of fleet.workers) route.limit(20e6);
    await sleep(length);
    for (const { route } of fleet.workers) route.heal();
  },

  async 'cut connections before replies'({ fleet, random, length }) {
    for (const end = now() + length; now() < end; await sleep(random.between(50, 400))) {
      void random.pick(fleet.workers).route.when('replies', '', (link) => link.cut());
    }
    for (const { route } of fleet.workers) route.heal();
  },

  async 'freeze a holder'({ worker, length }) {
    worker.pause();
    await sleep(length);
    worker.resume();
  },

  'kill a holder': ({ fleet, worker }) => fleet.replace(worker),

  'a holder leaves and another joins': (scene) => relieve(scene, scene.worker),

  'a bystander leaves and another joins': (scene) =>
    relieve(scene, scene.random.pick(scene.fleet.workers.filter((other) => other !== scene.worker))),
};

module.exports = { CLIENT_FAULTS };
