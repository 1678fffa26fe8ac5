import { inspect } from 'node:util';
import { startInstance } from '../support/instance';
import { scenario, TOPOLOGIES, until, World } from '../support/deployment';

const PASSWORD = 'open-sesame';

/** Defines `leaks(things)`, which names those that show the password, and the first way in which each does. */
function prepare({ load }, password) {
  const { inspect } = load('node:util');
  const ways: [string, (thing: unknown) => string][] = [['JSON', (thing) => JSON.stringify(thing)]];
  const whole = { maxArrayLength: null, maxStringLength: null };
  for (const depth of [2, 4, 6, 8, Infinity]) {
    for (const options of [{}, { showHidden: true, getters: true, customInspect: false }]) {
      ways.push([inspect({ depth, ...options }), (thing) => inspect(thing, { depth, ...whole, ...options })]);
    }
  }
  const shows = (print, thing) => {
    try {
      return print(thing).includes(password);
    } catch (error) {
      return error.message.includes(password);
    }
  };
  globalThis.leaks = (things) =>
    Object.entries(things).flatMap(([name, thing]) => {
      if (typeof thing !== 'object' || thing === null) return [`${name} is missing`];
      const way = ways.find(([, print]) => shows(print, thing));
      return way ? [`${name}, by ${way[0]}`] : [];
    });
}

async function start(world: World) {
  const topology = await world.start({ password: PASSWORD });
  const instance = world.own(await startInstance());
  await instance.run(prepare, PASSWORD);
  return { topology, instance };
}

/** Prints every kind of object that an application is given, each while it is in use. */
async function printEverything({ load }, lockOptions) {
  const { decorate } = load('./process-tools');
  const { Locked, LockHealthIndicator, LockModule, LockService } = load('nestjs-locked');
  const found: string[] = [];
  const print = (things) => void found.push(...globalThis.leaks(things));
  const events = {};
  for (const name of ['waiting', 'granted', 'busy', 'unavailable', 'released', 'lost']) {
    events[`the ${name} event`] = undefined;
    load('node:diagnostics_channel').subscribe(`nestjs-locked:${name}`, (event) => {
      events[`the ${name} event`] = event;
    });
  }

  class Orders {
    async pay() {}
  }
  decorate(Orders, 'pay', Locked('order'));
  const { options } = load('./servers').toModuleOptions(lockOptions);
  const imports = [LockModule.forRoot({ ...options, ttl: '1h', wait: 40_000, shutdownTimeout: 0 })];
  const root = { module: class App {}, imports, providers: [Orders] };
  const app = await load('@nestjs/core').NestFactory.createApplicationContext(root);
  const locks = app.get(LockService);
  const failure = (call) => call.then(() => undefined).catch((error) => error);

  await app.get(Orders).pay();
  const lock = await locks.acquire(['held', 'also held']);
  let leadership;
  const term = await new Promise((leading) => (leadership = locks.lead('leader', leading)));
  print({
    'a Lock': lock,
    'its signal': lock.signal,
    "a leader's Lock": term,
    'a Leadership': leadership,
    'the LockService': locks,
    'a decorated provider': app.get(Orders),
    'a bound instance': locks.bind(new Orders()),
    'the health indicator': app.get(LockHealthIndicator),
    'a busy error': await failure(locks.acquire('held', { wait: 200 })),
    'a deadlock error': await failure(locks.withLock('own', () => locks.acquire('own', { wait: 0 }))),
  });
  const overrun = async (inner) => {
    const told = load('node:events').once(inner.signal, 'abort');
    print({ 'the Lock of withLock': inner });
    await Promise.all([locks.forceRelease('forced'), told]);
    print({ "a signal's reason": inner.signal.reason });
    return inner;
  };
  print({ 'a loss whose result is the Lock': await failure(locks.withLock('forced', overrun)) });
  await lock.release();
  await app.close();
  print({ 'a released Lock': lock, 'an unavailable error': await failure(locks.acquire('late')) });
  print(events);
  return found;
}

scenario('no object, event, error or log line shows the password', TOPOLOGIES, async (world) => {
  const { topology, instance } = await start(world);

  expect(await instance.run(printEverything, topology.lockOptions)).toEqual([]);
  expect(instance.output).not.toContain(PASSWORD);
});

scenario('a password that Redis refuses shows in no error or log line', TOPOLOGIES, async (world) => {
  const { topology, instance } = await start(world);
  const mistyped = JSON.parse(JSON.stringify(topology.lockOptions).replaceAll(PASSWORD, `${PASSWORD}-2`));
  const tryToStart = async ({ load }, lockOptions) => {
    const locks = new (load('nestjs-locked').LockService)(
      load('./servers').toModuleOptions(lockOptions).options,
    );
    return globalThis.leaks({
      'the error of start': await locks.start().catch((error) => error),
      'the error of a call': await locks.tryAcquire('key').catch((error) => error),
      'the LockService': locks,
    });
  };

  expect(await instance.run(tryToStart, mistyped)).toEqual([]);
  expect(instance.output).not.toContain(PASSWORD);
});

scenario('a password that stops working shows in no error or log line', ['single'], async (world) => {
  const { topology: server, instance } = await start(world);
  await instance.run((context, options) => context.open(options), server.lockOptions);

  await server.client.config('SET', 'requirepass', 'another');
  await server.client.client('KILL', 'TYPE', 'normal');

  await until(async () => (await server.client.acl('LOG')).length > 0, 'a refused login');
  const call = async ({ locks }) =>
    globalThis.leaks({ 'the error': await locks.tryAcquire('key').then(String, (error) => error) });
  expect(await instance.run(call)).toEqual([]);
  expect(instance.output).not.toContain(PASSWORD);
});

it.concurrent('an error about the options does not repeat the password in them', async () => {
  const url = `redis://:${PASSWORD}@127.0.0.1`;
  const mistakes = {
    'another scheme': { redis: url.replace('redis', 'http') },
    'a port that is no number': { redis: `${url}:port` },
    'a URL for the options': url,
    'a list for redis': { redis: [url] },
    'a URL for quorum': { quorum: url },
    'a URL for store': { store: url },
    'a list in a quorum': { quorum: [[url], [url], [url]] },
  };
  const construct = ({ load }, mistakes) => {
    const { LockService } = load('nestjs-locked');
    const failure = (options) => {
      try {
        return new LockService(options);
      } catch (error) {
        return error;
      }
    };
    return globalThis.leaks(
      Object.fromEntries(Object.keys(mistakes).map((name) => [name, failure(mistakes[name])])),
    );
  };
  const instance = await startInstance();
  try {
    await instance.run(prepare, PASSWORD);
    expect(await instance.run(construct, mistakes)).toEqual([]);
  } finally {
    await instance.stop();
  }
});

scenario('a Lock prints as its key, id and token, and little else', ['single'], async (world) => {
  const locks = await world.service(await world.shared());
  await using lock = await locks.acquire(world.key);
  const { key, id, token } = lock;

  expect(JSON.parse(JSON.stringify(lock))).toMatchObject({ key, id, token });
  for (const text of [inspect(lock), inspect({ lock }, { depth: 6 })]) {
    expect(text.length).toBeLessThan(1000);
    for (const part of [key, id, String(token)]) expect(text).toContain(part);
  }
});
