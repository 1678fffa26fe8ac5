// An idle instance's first lock waits until the others have heard of it, which a dead one never does.
import { attempt, scenario, sleep } from '../../faults/harness';
import { newsSpread, withoutFailover } from '../losses';

for (const signal of ['SIGKILL', 'SIGSTOP']) {
  scenario(
    `a first lock with no wait is granted right after another instance got ${signal}`,
    signal === 'SIGKILL' ? ['single', 'cluster', 'quorum'] : ['single'],
    async (world) => {
      const server = await withoutFailover(world);
      const [other, idle] = await Promise.all([world.instance(server), world.service(server)]);
      // A quorum has no rate limits, so there an instance becomes idle only with time.
      if (world.kind === 'quorum') await sleep(11_000);
      else await idle.rateLimit(world.key, { limit: 5, per: '1m' });
      await newsSpread();

      process.kill(other.pid, signal);

      expect(await attempt(idle, world.key)).toBe('ran');
    },
  );
}
