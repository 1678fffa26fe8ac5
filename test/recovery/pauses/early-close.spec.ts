// In a file of its own, since an instance gives Redis only a moment to hear that it leaves.
import { LockService } from 'nestjs-locked';
import { scenario } from '../../faults/harness';
import { startRoute } from '../../support/servers';

scenario(
  'an instance that closes during its first heartbeat is not waited for',
  ['single'],
  async (world) => {
    const server = await world.start();
    const route: any = world.own(await startRoute(server));
    const locks = new LockService(route.lockOptions);
    const closed = new Promise((resolve) => route.when('replies', 'joined', () => resolve(locks.close())));

    await Promise.all([locks.start(), closed]);

    const fields = await server.client.hkeys('lock:~locked:record:{lock:~locked:server:0}');
    expect(fields).toContain('id');
    expect(fields.filter((field) => field.startsWith('m:'))).toEqual([]);
  },
);
