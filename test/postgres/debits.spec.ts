// Two processes debit one wallet. Each debit reads the balance and writes it back, so only the lock protects it.
import { LockService } from 'nestjs-locked';
import { range } from '../contract/helpers';
import { SLACK, timed, until, World } from '../faults/harness';
import { eventually } from '../nest/harness';
import { startInstance } from '../support/instance';
import { Database, startDatabase } from './support/database';
import { listLocks } from './support/harness';
import { stacks } from './support/stacks';

const world = new World('single');
let database: Database, redis, locks: LockService;

beforeAll(async () => {
  [database, redis] = await Promise.all([startDatabase(world), world.start()]);
  locks = await world.service(redis);
});
afterAll(() => world.end());
afterEach(() => eventually(async () => expect(await listLocks({ locks })).toEqual([]), 5000));

async function serve({ load }, file: string, ...settings: unknown[]) {
  load('./typescript');
  globalThis.app = await load(file).startWallets(...settings);
  return globalThis.app.getUrl();
}

describe.each(Object.keys(stacks))('with %s', (name) => {
  let a, b;
  async function start() {
    const instance = world.own(await startInstance(undefined));
    const lock = { ...redis.lockOptions, wait: '30s' };
    const url = await instance.run(
      serve,
      require.resolve('./support/wallet-app'),
      name,
      database.connection,
      lock,
    );
    async function post(path: string) {
      const response = await fetch(`${url}/${path}`, { method: 'POST' });
      await response.text();
      return response.status;
    }
    return Object.assign(instance, { post });
  }
  beforeAll(async () => void ([a, b] = await Promise.all([start(), start()])), 120_000);
  afterAll(() => Promise.all([a.stop(), b.stop()]));
  afterEach(() => expect(a.output + b.output).toBe(''));

  if (name.startsWith('typeorm-transactional')) {
    it('a commit hook that throws leaves no lock held', async () => {
      async function debitWithHook({ load }, key: string) {
        const { runInTransaction, runOnTransactionCommit } = load('typeorm-transactional');
        const thrown = new Promise<Error>((resolve) => process.once('uncaughtException', resolve));
        await runInTransaction(async () => {
          runOnTransactionCommit(() => JSON.parse('{'));
          await globalThis.app.get(load('nestjs-locked').LockService).withLock(key, () => {});
        });
        return (await thrown).name;
      }
      expect(await a.run(debitWithHook, 'hooked')).toBe('SyntaxError');
      await locks.withLock('hooked', () => {});
    });
  }

  it.each([
    ['@Transactional above @Locked', 'above'],
    ['@Transactional above @Locked on the route itself', 'route'],
    ['@Transactional below @Locked', 'below'],
    ['that order, called from another @Transactional method', 'nested'],
    ['an interceptor that commits, around a @Locked route', 'intercepted'],
    ['withLock inside a transaction', 'with-lock'],
    ...(name === 'MikroORM'
      ? [['a row in the identity map that is read again after locking', 'read-again']]
      : []),
  ])('none of 200 debits from 8 clients is lost under %s', async (_, path) => {
    const id = await database.newWallet();
    const statuses = new Set();
    async function client(n: number) {
      for (let times = 0; times < 25; times++) statuses.add(await (n % 2 ? a : b).post(`${id}/${path}`));
    }
    await Promise.all(range(8).map(client));
    expect({ statuses: [...statuses], lost: 200 - (await database.debits(id)) }).toEqual({
      statuses: [201],
      lost: 0,
    });
  });

  it('a transaction takes twenty keys without a warning', async () => {
    expect(await a.post('1/twenty-keys')).toBe(201);
  });

  it('two transactions that take two keys in opposite orders end in a 409 within the wait', async () => {
    const [one, other] = [await database.newWallet(), await database.newWallet()];
    let answers: Promise<number[]>;
    await database.withBarrier((reached) => {
      answers = Promise.all([a.post(`${one}/and/${other}`), b.post(`${other}/and/${one}`)]);
      return reached(2);
    });
    const { value: statuses, ms } = await timed(() => answers);
    // The first to give up frees its key, which may be in time for the other.
    expect(['201,409', '409,409']).toContain(statuses.sort().join());
    expect(ms).toBeLessThan(1000 + SLACK);
    const committed = statuses.filter((status) => status === 201).length;
    expect([await database.debits(one), await database.debits(other)]).toEqual([committed, committed]);
  });

  it('an instance that shuts down keeps the lock of its open transaction until that has committed', async () => {
    const id = await database.newWallet();
    let ends: Promise<unknown[]>;
    await database.withBarrier(async (reached) => {
      const slow = a.post(`${id}/slowly`);
      await reached(1);
      const closed = a.run(() => globalThis.app.close());
      await until(() => a.run(() => !globalThis.app.getHttpServer().listening), 'the shutdown to begin');
      ends = Promise.all([slow, b.post(`${id}/below`), closed]);
      await until(
        async () => (await locks.inspect(`wallet:${id}`)).waiting === 1,
        'the other to queue',
        5000,
      );
    });
    expect([await ends, await database.debits(id)]).toEqual([[201, 201, undefined], 2]);
  });
});
