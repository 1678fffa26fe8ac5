import { startInstance } from '../support/instance';
import { startRoute } from '../support/servers';
import { Kind, scenario, sleep } from './harness';

/** Starts a Nest application, and leaves a leader, a waiter and a fixed lease for `close()` to deal with. */
async function boot({ load }, lockOptions, key) {
  load('reflect-metadata');
  const { LockModule, LockService } = load('nestjs-locked');
  const { options, disconnect } = load('./servers').toModuleOptions(lockOptions);
  const root = LockModule.forRoot({ ...options, shutdownTimeout: 500 });
  const app = await load('@nestjs/core').NestFactory.createApplicationContext(root);
  const locks = app.get(LockService);
  await locks.acquire(key, { renew: false, ttl: '1h' });
  locks.acquire(key, { wait: Infinity }).catch(() => {});
  await new Promise((leading) => locks.lead(`${key}:leader`, leading));
  globalThis.close = () => app.close().then(disconnect);
}

const kinds: Kind[] = ['single', 'sentinel', 'cluster', 'quorum'];
const states: [string, Kind[], string?][] = [
  ['up', kinds],
  ['down', kinds, 'refuse'],
  ['silent', kinds, 'blackhole'],
];
for (const [state, where, fault] of states) {
  scenario(`a closed app lets Node exit while Redis is ${state}`, where, async (world) => {
    const route: any = world.own(await startRoute(await world.shared()));
    const instance = world.own(await startInstance());
    await instance.run(boot, route.lockOptions, world.key);

    route[fault]?.();
    await sleep(300);
    await instance.run(() => globalThis.close());
    instance.detach();

    const stillAlive = sleep(8000, 'still running', { ref: false });
    expect(await Promise.race([instance.exited, stillAlive])).toBe(0);
  });
}
