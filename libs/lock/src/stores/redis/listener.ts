import type { Redis, RedisOptions } from 'ioredis';
import { Connection, isReplyError } from './connection.js';
import type { Context } from './context.js';

/** A grant, or just the id of a holder that has been revoked. */
type Message = [id: string, token: string, after: number, name: string] | [id: string];

let listeners = 0;

/** Receives one server's wake-ups. */
export class Listener {
  readonly channel: string;
  listening = false;
  /** It has subscribed or been refused at least once. */
  settled = false;
  private readonly connection: Connection;

  /** `believes` says whether a grant that followed that local time may be entered without asking again. */
  constructor(
    private readonly context: Context,
    options: RedisOptions,
    private readonly believes: (after: number) => boolean,
  ) {
    // Its own channel for each server, since a Cluster sends every message to all of them.
    this.channel = context.names.channel(`${context.host.client}.${++listeners}`);
    this.connection = new Connection(options, {
      up: (client) => this.subscribe(client),
      down: () => this.set(false),
    });
  }

  /** Finds out a connection that has died without a word. */
  ping(): void {
    if (this.listening) this.connection.call('ping', []).catch(() => undefined);
  }

  close(): void {
    this.set(false);
    this.connection.close();
  }

  private subscribe(client: Redis): void {
    client.on('message', (_channel: string, text: string) => this.receive(text));
    this.connection.call('subscribe', [this.channel]).then(
      () => {
        this.settled = true;
        this.connection.proved();
        this.set(true);
      },
      (error: Error) => {
        if (!isReplyError(error)) return;
        if (!/^NOPERM|unknown command/.test(error.message)) return this.connection.drop(error);
        this.settled = true;
        const slower = `The Redis user may not subscribe to "${this.context.names.channel('*')}". Locks work, but waiters poll, so hand-overs are slower`;
        this.context.host.log.write('warn', 'channels', slower);
      },
    );
  }

  private set(listening: boolean): void {
    if (this.listening !== listening) this.context.host.poll();
    this.listening = listening;
  }

  receive(text: string): void {
    const { host, names } = this.context;
    try {
      for (const message of JSON.parse(text) as Message[]) {
        if (message.length === 1) {
          host.revoked(message[0]);
          continue;
        }
        const [id, token, after, name] = message;
        host.granted(names.keyOf(name)!, id, Number(token), this.believes(after) ? after : undefined);
      }
    } catch {
      host.log.write('warn', 'message', 'Ignored a message on the lock channel that no lock sent');
    }
  }
}
