// During a rolling deploy, a retry may reach either build. It never runs the work a second time.
import { scenario, World } from '../faults/harness';
import { type Build, both, ORDERS, start } from './builds';

/** Runs in an instance: serves routes that answer with `build`. Gives its address. */
async function serve({ load, library }, build: string, lock: object) {
  load('reflect-metadata');
  const { Body, Controller, HttpException, Post } = load('@nestjs/common');
  const { Idempotent, LockModule } = library;
  const key = 'pay:{header.x-user}:{header.idempotency-key}';
  const routes = {
    whole: {},
    own: { fingerprint: (body) => ({ sum: body.sum, at: new Date(0), items: new Set([1n]) }) },
    declined: build === 'present' ? { keepIf: () => true } : {},
  };
  class Payments {}
  const { prototype } = Payments;
  for (const [name, options] of Object.entries(routes)) {
    const value = async () => {
      if (name === 'declined') throw new HttpException(build, 402);
      return { build };
    };
    Body()(prototype, name, 0);
    const decorators = [Post(`${name}/:order`), Idempotent(key, options)];
    const plain = { value, writable: true, configurable: true };
    Object.defineProperty(prototype, name, plain);
    Object.defineProperty(prototype, name, Reflect.decorate(decorators, prototype, name, plain));
  }
  Controller()(Payments);
  const root = { module: class App {}, imports: [LockModule.forRoot(lock)], controllers: [Payments] };
  const app = await load('@nestjs/core').NestFactory.create(root, { logger: false });
  await app.listen(0, '127.0.0.1');
  return app.getUrl();
}

/** For each build, a function that sends a request and gives the body, or the status of a refusal. */
async function clients(world: World, ...order: Build[]) {
  const instances = await both(world, ...order);
  const { lockOptions } = await world.shared();
  const urls = await Promise.all(instances.map(({ run }, index) => run(serve, order[index], lockOptions)));
  return urls.map((url) => async (route: string, order = 1, sum = 5) => {
    const response = await fetch(`${url}/${route}/${order}`, {
      method: 'POST',
      headers: { 'x-user': world.key, 'idempotency-key': route, 'content-type': 'application/json' },
      body: JSON.stringify({ sum }),
    });
    const body: any = await response.json();
    return body.build ?? (response.status === 402 ? `402 ${body.message}` : response.status);
  });
}

for (const [first, second] of ORDERS) {
  scenario(`a response of the ${first} build is replayed by the ${second} one`, ['single'], async (world) => {
    const [a, b] = await clients(world, first, second);
    for (const route of ['whole', 'own'])
      expect([await a(route), await b(route), await b(route, 1, 6)]).toEqual([first, first, 422]);
    if (first !== 'present') return;
    expect([await a('own', 2), await a('declined'), await b('declined')]).toEqual([
      422,
      '402 present',
      '402 present',
    ]);
  });

  scenario(`an entity of the ${first} build is replayed by the ${second} one`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const pay = ({ locks, load }, key, payer) => {
      const Decimal = load('decimal.js');
      class Receipt {
        payer = payer;
        lines = new Map([['tea', Buffer.from('a')]]);
        cvc = 'secret';
      }
      load('class-transformer').Exclude()(Receipt.prototype, 'cvc');
      const work = () => [new Receipt(), new Decimal('19.99')];
      const fingerprint = [new Decimal(1), new Map([[1, undefined]]), Buffer.from('a'), { no: undefined }];
      return locks
        .idempotent(key, work, { fingerprint })
        .then(([{ payer, cvc }, total]) => [payer, cvc, `${total}`]);
    };
    await a.run(pay, world.key, 'a');
    expect(await b.run(pay, world.key, 'b')).toEqual(['a', undefined, '19.99']);
  });
}

scenario(
  'the release answers 410 where a new option has stored what it cannot read',
  ['single'],
  async (world) => {
    const [released, present] = await both(world, 'released', 'present');
    const encrypting = await start(world, 'present', await world.shared(), {
      encryptionKeys: ['k'.repeat(32)],
    });
    const keys = ['typed', 'error', 'encrypted'].map((name) => world.key + name);
    await present.run(async ({ locks, load }, [typed, error]) => {
      const Decimal = load('decimal.js');
      await locks.idempotent(typed, () => ({ total: new Decimal(5) }), { types: [Decimal] });
      await locks
        .idempotent(error, () => Promise.reject(new Error('no')), { keepIf: () => true })
        .catch(() => {});
    }, keys);
    await encrypting.run(({ locks }, key) => locks.idempotent(key, () => 'paid'), keys[2]);

    const retry = ({ locks }, key) =>
      locks.idempotent(key, () => 'a second run').catch((error) => error.code);
    for (const key of keys) expect(await released.run(retry, key)).toBe('RESULT_NOT_KEPT');
  },
);

scenario(
  'the release runs the work again for a result that has been forgotten',
  ['single'],
  async (world) => {
    const [released, present] = await both(world, 'released', 'present');
    const pay = ({ locks }, key, payer) => locks.idempotent(key, () => payer);
    await present.run(pay, world.key, 'first');
    await present.call('forgetResult', world.key);
    const answers = [
      await released.run(pay, world.key, 'second'),
      await present.run(pay, world.key, 'third'),
    ];
    expect(answers).toEqual(['second', 'second']);
  },
);

scenario("the release's results are listed and forgotten", ['single'], async (world) => {
  const [post] = await clients(world, 'released');
  const [present] = await both(world, 'present');
  await post('whole');
  const key = `pay:${world.key}:whole`;
  const list = async ({ locks, load }, key) =>
    load('node:stream').Readable.from(locks.listResults(key)).toArray();
  expect(await present.run(list, key)).toMatchObject([{ key, status: 201 }]);
  expect([await present.call('forgetResult', key), await present.run(list, key)]).toEqual([true, []]);
});
