import { now, sleep } from '../../../core/time/clock.js';
import { RETRY_LATER } from '../../../core/time/time-limits.js';
import type { Connection } from '../connection/connection.js';
import type { Context } from '../batching/operation.js';

/** How long one instance scans before another may take over. */
const TURN = 1000;

/** One page of the names on one server that match `pattern`, and the cursor of the next. */
export async function scanPage(
  connection: Connection,
  cursor: string,
  pattern: string,
  ...filter: string[]
): Promise<[string, string[]]> {
  return (await connection.call('scan', [cursor, 'MATCH', pattern, 'COUNT', 1000, ...filter])) as [
    string,
    string[],
  ];
}

/** Indexes what a dead instance may have left on one server. Instances take turns, which heartbeats give out. */
export class LeftoverScan {
  /** The cursor to go on from, or 'end'. It is set from the start of a turn until that turn has been reported. */
  reached: string | undefined;
  private running = false;

  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
  ) {}

  /** For a heartbeat: whether it would take a turn, and where its last one ended. */
  report(wanted: boolean): { scans: boolean; scannedTo?: string } {
    if (this.running) return { scans: false };
    const scannedTo = this.reached;
    this.reached = undefined;
    return { scans: wanted, scannedTo };
  }

  async takeTurn(from: string): Promise<void> {
    const { context } = this;
    this.reached = from;
    this.running = true;
    try {
      for (const end = now() + TURN; this.reached !== 'end' && now() < end;) {
        const [cursor, names] = await scanPage(this.connection, this.reached, context.names.pattern(''));
        const taken = names.every((name) => context.names.isPermanent(name) || context.sweepLater(name, 0));
        // The sweeper takes no more names until it has indexed some, and this page is then read again.
        if (!taken) await sleep(RETRY_LATER / 2);
        else this.reached = cursor === '0' ? 'end' : cursor;
      }
    } catch (error) {
      if (!/^NOPERM|unknown command/.test((error as Error).message)) return;
      const kept =
        'The Redis user may not SCAN, so the lock keys of a dead instance stay until they are next used';
      context.instance.log.write('warn', 'sweep', kept);
      this.reached = 'end';
    } finally {
      this.running = false;
    }
  }
}
