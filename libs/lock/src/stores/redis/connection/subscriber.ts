import type { Redis } from 'ioredis';
import { now, orAfter } from '../../../core/time/clock.js';
import { SECOND_CONNECTION_AFTER } from '../../../core/time/time-limits.js';
import { Connection, type Endpoint } from './connection.js';
import { isReplyError } from './ioredis.js';
import type { Announcement } from '../recovery/heartbeat.js';
import type { Context } from '../batching/operation.js';

/** A grant, or just the id of a holder that has been revoked. */
type WakeUp = [id: string, token: string, after: number, name: string] | [id: string];

export interface SubscriberEvents {
  subscribed(): void;
  announced(announcement: Announcement): void;
  /** Whether a grant that followed that local time may be entered without asking again. */
  believes(after: number): boolean;
}

/** Receives one server's wake-ups, and the announcements of other instances. */
export class Subscriber {
  /** The first SUBSCRIBE has not been answered yet. */
  pending = true;
  /** Since when it has been subscribed without a break, or `Infinity`. */
  private since = Infinity;
  private publishRefused = false;
  private readonly connection: Connection;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    private readonly channels: Readonly<Record<'own' | 'roster' | 'forgotten', string>>,
    private readonly events: SubscriberEvents,
  ) {
    this.connection = new Connection(endpoint, {
      up: (client) => void this.subscribe(client),
      down: () => this.setSince(Infinity),
    });
  }

  /** Whether wake-ups and announcements can be expected. */
  get listening(): boolean {
    return this.since < Infinity && !this.publishRefused;
  }

  /** Whether every announcement since that local time has been received. */
  async heardAllSince(time: number): Promise<boolean> {
    return this.listening && (await this.catchUp()) && this.since <= time;
  }

  /** Redis has refused PUBLISH from a script. */
  refusedPublish(): void {
    if (this.listening) this.warnOfPolling('Redis refuses PUBLISH from a script');
    this.publishRefused = true;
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
      this.pending = false;
      return this.warnOfPolling(`The Redis user may not subscribe to "${this.context.names.channel('*')}"`);
    }
    this.connection.proved();
    this.pending = false;
    this.events.subscribed();
    this.setSince(now());
  }

  private warnOfPolling(reason: string): void {
    const text = `${reason}. Locks work, but waiters poll, so hand-overs are slower`;
    this.context.instance.log.write('warn', 'channels', text);
  }

  private hear(channel: string, text: string): void {
    try {
      if (channel === this.channels.own) return this.receive(text);
      if (channel === this.channels.forgotten) return this.context.hearForgotten(text);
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
    this.since = since;
    this.context.instance.recheck();
  }
}
