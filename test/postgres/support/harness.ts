// An application in the test's own process, where a test can stop it at any line, and a rival in another process.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { LockService } from 'nestjs-locked';
import { World } from '../../faults/harness';
import { afterTest, AppSpec, eventually, startApp } from '../../nest/harness';
import { Database, startDatabase } from './database';
import { Stack, stacks } from './stacks';

export const stackNames = Object.keys(stacks);

/** A task for an instance's process. */
export async function listLocks({ locks }) {
  const all = [];
  for await (const { key, waiting } of locks.list()) all.push({ key, waiting });
  return all;
}

/** PostgreSQL, Redis and the rival, for the whole file. */
export function useServers() {
  const world = new World('single');
  const servers = {} as { database: Database; redis: any; rival: any };
  beforeAll(async () => {
    [servers.database, servers.redis] = await Promise.all([startDatabase(world), world.start()]);
    servers.rival = await world.instance(servers.redis);
  });
  afterAll(() => world.end());

  const inUse = () => servers.rival.run(listLocks);

  /** Waits until nothing is held. The lease of a lock that is left behind would be renewed, so it cannot pass. */
  const expectAllFree = () => eventually(async () => expect(await inUse()).toEqual([]), 5000);

  /** One stack's connections, for the enclosing `describe`. */
  function useStack(name: string) {
    const db = {} as Stack;
    beforeAll(async () => {
      // It takes a storage driver only once. Its stacks come last, since the others need Nest's first copy.
      if (name.startsWith('typeorm-transactional')) jest.resetModules();
      Object.assign(db, await stacks[name](servers.database.connection));
    });
    afterAll(() => db.close());

    /** Starts an application and opens a wallet. When the test ends, no lock may be left. */
    async function start({ lock, imports = [], providers = [], ...spec }: AppSpec = {}) {
      const started = await startApp({
        ...spec,
        lock: { ...servers.redis.lockOptions, shutdownTimeout: 1000, ...lock },
        imports: [...(db.imports ?? []), ...imports],
        providers: [...(db.providers ?? []), ...providers],
      });
      db.attach?.(started.app);
      afterTest(() => expectAllFree().finally(started.close));
      const id = await servers.database.newWallet();
      const key = `wallet:${id}`;
      const debits = () => servers.database.debits(id);
      return { ...started, id, key, debits, rivalEnters: () => rivalEnters(started.locks, key) };
    }
    return { db, start };
  }

  async function rivalEnters(locks: LockService, key: string): Promise<boolean> {
    // A release that a transaction's hook is about to send gets to Redis first.
    await nextTurn();
    await locks.inspect(key);
    const attempt = async ({ locks }, key) => Boolean(await (await locks.tryAcquire(key))?.release());
    return servers.rival.run(attempt, key);
  }

  return { servers, useStack, inUse, expectAllFree };
}

export class RolledBack extends Error {}
export const rollBack = () => Promise.reject(new RolledBack());
