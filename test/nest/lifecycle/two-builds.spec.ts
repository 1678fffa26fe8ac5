// A CommonJS library inside an ES module application loads both builds into one process.
import request from 'supertest';
import { startInstance } from '../../support/instance';
import { scenario } from '../../support/deployment';

/** An application whose decorators come from one build and whose module from the other. Gives its URL. */
async function boot({ load }, from, lockOptions) {
  const { builds, decorate } = load('./process-tools');
  const { Controller, Get } = load('@nestjs/common');
  const all = await builds();
  const { Locked, LockBusyError, RateLimited, RunOnce } = all[from.decorators];
  const { LockModule, LockService } = all[from.module];

  class Orders {
    async skip() {}
    async fallBack() {}
    async busy() {}
    async limited() {}
    async traced() {
      return locks.current()?.key;
    }
    async current() {
      return locks.current()?.key;
    }
    async once() {
      return locks.current()?.key;
    }
    async join(inner?: () => unknown) {
      return inner ? inner() : 'joined';
    }
  }
  decorate(Orders, 'skip', Locked('held', { onBusy: 'skip' }));
  decorate(Orders, 'fallBack', Locked('held', { onBusy: (error) => error instanceof LockBusyError }));
  decorate(Orders, 'busy', Get('busy'), Locked('held'));
  decorate(Orders, 'limited', Get('limited'), RateLimited('calls', { limit: 1, per: '1h' }));
  const span = (_prototype, _name, descriptor) => {
    const original = descriptor.value;
    descriptor.value = function (...args) {
      return original.apply(this, args);
    };
    for (const key of Reflect.getMetadataKeys(original))
      Reflect.defineMetadata(key, Reflect.getMetadata(key, original), descriptor.value);
  };
  decorate(Orders, 'traced', Get('traced'), span, Locked('{header.x-tenant}'));
  decorate(Orders, 'current', Locked('current'));
  decorate(Orders, 'once', RunOnce('job', { per: '1h' }));
  decorate(Orders, 'join', Locked('shared', { reentrant: true }));
  Controller()(Orders);

  const imports = [LockModule.forRoot({ ...lockOptions, wait: 0 })];
  const root = { module: class App {}, imports, controllers: [Orders] };
  const app = await load('@nestjs/core').NestFactory.create(root, { logger: false });
  await app.listen(0, '127.0.0.1');
  const locks = app.get(LockService);
  await locks.acquire('held', { wait: '30s' });
  Object.assign(globalThis, { locks, orders: app.get(Orders) });
  return app.getUrl();
}

async function callEach() {
  const { locks, orders } = globalThis as any;
  const outcome = (call) => call.catch((error) => error.code ?? error.message);
  const joinByHand = () => locks.withLock('shared', () => 'joined', { reentrant: true });
  return {
    skip: await outcome(orders.skip()),
    onBusy: await outcome(orders.fallBack()),
    current: await outcome(orders.current()),
    runOnce: await outcome(orders.once()),
    methodInMethod: await outcome(orders.join(() => orders.join())),
    methodInWithLock: await outcome(locks.withLock('shared', () => orders.join())),
    withLockInMethod: await outcome(orders.join(joinByHand)),
  };
}

for (const from of [
  { decorators: 'require', module: 'import' },
  { decorators: 'import', module: 'require' },
]) {
  const start = async (world) => {
    const instance = world.own(await startInstance());
    const { lockOptions } = await world.shared();
    return { instance, url: await instance.run(boot, from, { ...lockOptions, prefix: world.key }) };
  };
  const mix = `decorators from ${from.decorators} and the module from ${from.module}`;

  scenario(`onBusy, re-entry and current() work with ${mix}`, ['single'], async (world) => {
    const { instance } = await start(world);

    expect(await instance.run(callEach)).toEqual({
      skip: undefined,
      onBusy: true,
      current: 'current',
      runOnce: 'run-once:job',
      methodInMethod: 'joined',
      methodInWithLock: 'joined',
      withLockInMethod: 'joined',
    });
  });

  scenario(`routes have their request and send Retry-After with ${mix}`, ['single'], async (world) => {
    const http = request((await start(world)).url);

    await http.get('/traced').set('x-tenant', 'ann').expect(200, 'ann');
    await http.get('/busy').expect(409).expect('Retry-After', /^\d+$/);
    await http.get('/limited').expect(200);
    await http.get('/limited').expect(429).expect('Retry-After', /^\d+$/);
  });
}

it.concurrent("an error is an instance of its own classes in either build, and of no other's", async () => {
  const kinds = [
    'LockBusyError',
    'LockUnavailableError',
    'RateLimitError',
    'LockLostError',
    'LockDeadlockError',
  ];
  const classify = async ({ load }, kinds, maker, judge) => {
    const builds = await load('./process-tools').builds();
    const classes = { ...builds[judge], Subclass: class extends builds[judge].LockBusyError {} };
    const errors = kinds.map((kind) => new builds[maker][kind]('key'));
    const lookalike = Object.assign(new Error(), { code: 'LOCK_BUSY' });
    return [...errors, lookalike, null].map((error) =>
      ['LockError', ...kinds, 'Subclass'].filter((name) => error instanceof classes[name]),
    );
  };
  const expected = [...kinds.map((kind) => ['LockError', kind]), [], []];
  const instance = await startInstance();
  try {
    expect(await instance.run(classify, kinds, 'require', 'import')).toEqual(expected);
    expect(await instance.run(classify, kinds, 'import', 'require')).toEqual(expected);
  } finally {
    await instance.stop();
  }
});
