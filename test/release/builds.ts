// Processes on the last release and on the present build, as in a rolling deploy.
import { outcome, PATIENT, until, World } from '../faults/harness';
import { startInstance } from '../support/instance';
import { releasedBuild } from './release';

// Not in a hook, which concurrent tests do not wait for.
const builds = { released: releasedBuild(), present: 'nestjs-locked' };
export type Build = keyof typeof builds;

/** Each build in turn as the first to act. */
export const ORDERS: [Build, Build][] = [
  ['released', 'present'],
  ['present', 'released'],
];

async function open(context, build, options) {
  context.library = context.load(build);
  context.locks = new context.library.LockService(context.load('./servers').toModuleOptions(options).options);
  context.calls = {};
  await context.locks.start();
}

/** Asks for a lock, and stays inside until `leave`. */
function ask({ locks, calls, emit }, name, key, options) {
  const call: any = (calls[name] = {});
  const work = ({ id, token, signal }) =>
    new Promise((leave) => {
      call.leave = leave;
      signal.addEventListener('abort', () => emit(`${name} told`));
      emit(`${name} entered`, { id, token });
    });
  call.outcome = locks.withLock(key, work, options).catch((error) => error.code);
}

function leave({ calls, emit }, name) {
  emit(`${name} left`);
  calls[name].leave('done');
  return calls[name].outcome;
}

/** A process on one of the builds. A task for its `run` gets `locks`, and that build's exports as `library`. */
export async function start(world: World, build: Build, target, defaults = {}) {
  const instance = world.own(await startInstance());
  await instance.run(open, builds[build], { ttl: 10_000, ...target.lockOptions, ...defaults });
  const call = (method: string, ...args: unknown[]): Promise<any> =>
    instance.run(({ locks }, method, args) => locks[method](...args), method, args);
  let claims = 0;
  return {
    call,
    run: instance.run,
    process: instance,
    /** Gives 'ran' or an error code. */
    attempt: (key: string, options = {}) =>
      outcome(
        instance.run(({ locks }, key, options) => locks.withLock(key, () => 'ran', options), key, {
          wait: 0,
          ...options,
        }),
      ),
    queued: (count: number) =>
      until(async () => (await call('inspect', world.key)).waiting === count, `${count} waiting`),
    async claim(options = {}) {
      const name = `claim ${++claims}`;
      await instance.run(ask, name, world.key, { wait: PATIENT, ...options });
      const seen = (what: string) => () => instance.event(`${name} ${what}`);
      return {
        entered: seen('entered'),
        told: seen('told'),
        left: seen('left'),
        leave: () => instance.run(leave, name),
      };
    },
  };
}

/** A process on each of these builds, on the file's servers. */
export async function both(world: World, ...order: Build[]) {
  const server = await world.shared();
  await world.granting(await world.service(server));
  return Promise.all(order.map((build) => start(world, build, server)));
}
