import { now } from '../../../core/time/clock.js';
import type { Operation } from '../batching/operation.js';
import { IDLE_GOOD_FOR } from '../scripts/heartbeat.js';
import { RATES } from '../scripts/rates.js';
import type { HeartbeatReply } from './heartbeat.js';
import type { Roster } from './roster.js';

/** An instance that has not asked for a lock is idle after this long, or as soon as it uses a rate limit. */
const IDLE_AFTER = 10_000;

/**
 * A quiet period does not wait for an instance that has never asked for a lock. But one that was cut off cannot know
 * whether another has taken its first lock since. So it believes in idleness only for `IDLE_GOOD_FOR` after its last
 * heartbeat, and a first lock waits until each member has either read the news or been silent for that long.
 */
export class Idleness {
  private state: 'unused' | 'idle' | 'waking' | 'awake' = 'unused';
  private idleFrom = now() + IDLE_AFTER;
  /** By epoch, the first version of the roster in which this instance is no longer idle. */
  private readonly wokeIn = new Map<string, number>();
  private woken: (() => void) | undefined;

  /** `rosters` gives one for each shard. */
  constructor(private readonly rosters: () => Roster[]) {}

  /** No other instance can believe that this one is idle. */
  get mayLock(): boolean {
    return this.state === 'awake' || this.state === 'unused';
  }

  get waking(): boolean {
    return this.state === 'waking';
  }

  /** Takes each operation. For the one that ends idleness, it gives a promise that settles once locks may be taken. */
  note({ lease, script }: Operation): Promise<void> | undefined {
    if (script === RATES) this.idleFrom = 0;
    if (lease && this.state === 'unused') this.state = 'awake';
    if (!lease || this.state !== 'idle') return undefined;
    this.state = 'waking';
    return new Promise((resolve) => (this.woken = resolve));
  }

  /** Whether the heartbeat that is about to be sent says that this instance is idle. */
  declare(): boolean {
    if (this.state === 'unused' && now() >= this.idleFrom) this.state = 'idle';
    return this.state === 'idle';
  }

  /** Takes a heartbeat's reply. One shard's word is enough, since `others` needs every shard to agree. */
  update({ epoch, readByAll }: HeartbeatReply): void {
    if (readByAll === undefined || !this.waking) return;
    if (!this.wokeIn.has(epoch.id)) this.wokeIn.set(epoch.id, epoch.version);
    if (readByAll < this.wokeIn.get(epoch.id)!) return;
    this.state = 'awake';
    this.woken?.();
  }

  /** The instances that cannot be holding a lock. Each shard must say so, since a lock can move with its slot. */
  others(): string[] {
    const lists = this.rosters().map((roster) => roster.idleSince(now() - IDLE_GOOD_FOR));
    return [...(lists[0] ?? [])].filter((id) => lists.every((list) => list.has(id)));
  }
}
