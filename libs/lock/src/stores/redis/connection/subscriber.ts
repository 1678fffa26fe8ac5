import type { Redis } from 'ioredis';
import { now, orAfter } from '../../../core/clock.js';
import { SECOND_CONNECTION_AFTER } from '../../../core/time-limits.js';
import { Connection, type Endpoint } from './connection.js';
import { isReplyError } from './ioredis.js';
import type { Announcement } from '../recovery/heartbeat.js';
import type { Context } from '../batching/operation.js';

/** A grant, or just the id of a holder that has been revoked. */
type WakeUp = [id: string, token: string, after: number, name: string] | [id: string];

export interface SubscriberEvents {
  /** `'down'` also stands for a refusal. */
  changed(subscription: 'up' | 'down'): void;
  announced(announcement: Announcement): void;
  /** Whether a grant that followed that local time may be entered without asking again. */
  believes(after: number): boolean;
}

/** Receives one server's wake-ups, and the announcements of other instances. */
export class Subscriber {
  /** Since when it has been subscribed without a break, or `Infinity`. */
  since = Infinity;
  private readonly connection: Connection;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    private readonly channels: { readonly own: string; readonly roster: string },
    private readonly events: SubscriberEvents,
  ) {
    this.connection = new Connection(endpoint, {
      up: (client) => void this.subscribe(client),
      down: () => this.setSince(Infinity),
    });
  }

  /** Gives `true` once all that was published before now has been received. It also detects a dead connection. */
  catchUp(): Promise<boolean> {
    if (this.since === Infinity) return Promise.resolve(false);
    const pong = this.connection.call('ping').then(Boolean, () => false);
    return orAfter(pong, SECOND_CONNECTION_AFTER, false);
  }

  reconnect(): void {
    this.connection.drop(new Error('the server has changed'));
  }

  close(): void {
    this.connection.close();
  }

  /** Takes wake-ups, from the channel or from a reply. */
  receive(text: string): void {
    const { instance, names } = this.context;
    for (const wakeUp of JSON.parse(text) as WakeUp[]) {
      if (wakeUp.length === 1) instance.revoked(wakeUp[0]);
      else {
        const [id, token, after, name] = wakeUp;
        instance.granted(
          names.keyOf(name)!,
          id,
          Number(token),
          this.events.believes(after) ? after : undefined,
        );
      }
    }
  }

  private async subscribe(client: Redis): Promise<void> {
    client.on('message', (channel: string, text: string) => this.hear(channel, text));
    try {
      await Promise.all(
        Object.values(this.channels).map((name) => this.connection.call('subscribe', [name])),
      );
    } catch (error) {
      if (!isReplyError(error)) return;
      if (!/^NOPERM|unknown command/.test((error as Error).message))
        return this.connection.drop(error as Error);
      this.events.changed('down');
      const slower = `The Redis user may not subscribe to "${this.context.names.channel('*')}". Locks work, but waiters poll, so hand-overs are slower`;
      return this.context.instance.log.write('warn', 'channels', slower);
    }
    this.connection.proved();
    this.setSince(now());
  }

  private hear(channel: string, text: string): void {
    try {
      if (channel === this.channels.own) return this.receive(text);
      const [, instance, longest, began, epoch, version] = /^(\S+) (\d+) ([01]) (\S+) (\d+)$/.exec(text)!;
      this.events.announced({
        instance,
        longest: Number(longest),
        began: began === '1',
        epoch,
        version: Number(version),
      });
    } catch {
      this.context.instance.log.write(
        'warn',
        'message',
        'Ignored a message on the lock channel that no lock sent',
      );
    }
  }

  private setSince(since: number): void {
    if (since !== this.since) this.events.changed(since === Infinity ? 'down' : 'up');
    this.since = since;
    this.context.instance.recheck();
  }
}
