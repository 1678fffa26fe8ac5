// What can be learnt of a server without writing to it.
import { now } from '../../../core/time/clock.js';
import { OUT_OF_TOUCH, OVERLAP } from '../../../core/time/time-limits.js';
import type { Connection } from './connection.js';
import { type Info, readInfo } from './probe.js';

export interface Look {
  readonly info: Info | undefined;
  /** The local time at which the server was asked, and the latest that its own clock can have shown. */
  readonly sentAt: number;
  readonly time: number;
  /** Its record shows a quiet period in which instances may still be putting things back. */
  readonly quiet: boolean;
}

export async function look(connection: Connection, record: string | undefined): Promise<Look> {
  const sentAt = now();
  const [info, clock, fields] = await Promise.all([
    readInfo(connection),
    connection.call('time'),
    // A node of a Cluster that is given as a single server may not have the record's slot.
    record ? connection.call('hmget', [record, 'quiet', 'since']).catch(() => []) : [],
  ]);
  const time = (Number((clock as string[])[0]) + 1) * 1000;
  const [quiet, since] = fields as (string | null)[];
  // Only a heartbeat ends a quiet period, so the record still shows one if every instance has gone since.
  return { info, sentAt, time, quiet: quiet === '1' && time < Number(since) + OVERLAP + OUT_OF_TOUCH };
}
