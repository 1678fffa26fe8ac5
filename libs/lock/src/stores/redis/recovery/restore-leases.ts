import { sleep } from '../../../core/clock.js';
import type { Grant } from '../../../core/store.js';
import { RETRY_SOON } from '../../../core/time-limits.js';
import { restore } from '../features/lock-operations.js';
import type { Context } from '../batching/operation.js';

/**
 * Writes each of this instance's leases again. Returns when every lease is in Redis or its holder has been told, or
 * when that is no longer `wanted`. It covers all shards, since the slot map can be out of date while a slot moves.
 * `keysDeleted`: the server takes no lost lease back, and will not wait for one to end.
 */
export async function restoreLeases(
  context: Context,
  wanted: () => boolean,
  keysDeleted = false,
): Promise<void> {
  const { instance, names, settings } = context;
  const putBack = async (lease: Grant): Promise<void> => {
    const key = names.lock(lease.key);
    while (lease.active && wanted()) {
      const { status } = await context.submit(restore(key, lease));
      // On a quorum the other members may still have the lease, unless its key has been deleted there too.
      if (status === 'gone' && (settings.role === 'alone' || keysDeleted))
        instance.revoked(lease.id, 'Redis no longer has it');
      if (status !== 'unavailable') return;
      await sleep(RETRY_SOON);
    }
  };
  await Promise.all(Array.from(instance.leases(), putBack));
}
