import type { Connection } from '../connection/connection.js';
import { isReplyError } from '../connection/ioredis.js';

/** Where Redis sends the names of the tracked keys that have changed. */
const CHANGED = '__redis__:invalidate';
/** Refusals that are worth another try. */
const PASSING = /^(LOADING|BUSY|MASTERDOWN) /;

/** What has changed the release's record. `'ours'`: a later release has said that it wrote there. */
export type LegacyChange = 'ours' | 'unknown' | 'flush';

/**
 * Hears of an instance of release 0.1.0 before it can take a lock. That release announces nothing, but it starts by
 * writing its record, and Redis can report that write. Our own writes there are announced just before their report.
 */
export class LegacyWatch {
  private readonly writtenByUs = new Set<string>();

  /** `prefix` begins the name of every such record, and is also the channel of our announcements. */
  constructor(
    private readonly prefix: string,
    private readonly changed: (how: LegacyChange) => void,
  ) {}

  /** Call it before the connection's first SUBSCRIBE. Where Redis refuses, the next heartbeat finds the release. */
  async start(connection: Connection): Promise<void> {
    this.writtenByUs.clear();
    try {
      // The release cannot run where this script fails, and tracking can crash some of those older servers.
      const [id] = await Promise.all([
        connection.call('client', ['id']),
        connection.call('eval', ['#!lua flags=no-writes\nreturn 1', 0]),
      ]);
      await connection.call('client', [
        'tracking',
        'on',
        'redirect',
        id as number,
        'bcast',
        'prefix',
        this.prefix,
      ]);
      await connection.call('subscribe', [this.prefix]);
    } catch (error) {
      if (!isReplyError(error) || PASSING.test((error as Error).message)) throw error;
    }
  }

  /** Gives whether the message was for this. */
  hear(channel: string, name: string): boolean {
    if (channel === this.prefix) this.writtenByUs.add(name);
    if (channel !== CHANGED) return channel === this.prefix;
    // A flush is reported with no name.
    if (name === '') this.changed('flush');
    else {
      this.changed(this.writtenByUs.has(name) ? 'ours' : 'unknown');
      this.writtenByUs.clear();
    }
    return true;
  }
}
