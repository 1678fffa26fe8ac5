import { LockService } from 'nestjs-locked';
import { startQuorum } from '../../support/servers';
import { sleep, until } from '../../support/wait';

const ttl = 2000;

// Contenders split the vote, so a lock is often granted by three of five.
it.concurrent.each(['pause', 'kill'])(
  'a lock granted by a bare majority outlasts a minority: %s',
  async (fault) => {
    const quorum = await startQuorum();
    const { servers } = quorum;
    const locks = new LockService({ ...quorum.lockOptions, ttl });
    try {
      await locks.start();
      const taken = servers.slice(3);
      for (const { client } of taken) await client.set('lock:key', 'a rival');
      // Members end their first quiet period at different moments.
      const lock = await until(() => locks.tryAcquire('key'));
      for (const server of servers.slice(0, 2)) await server[fault]();
      for (const { client } of taken) await client.del('lock:key');

      await sleep(1.5 * ttl);

      expect(lock.signal.aborted).toBe(false);
      expect(await lock.release()).toBe(true);
    } finally {
      await locks.close();
      await quorum.stop();
    }
  },
);
