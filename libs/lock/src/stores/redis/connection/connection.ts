import type { Redis, RedisOptions } from 'ioredis';
import { Alarm, alarmAfterReading, detached, now } from '../../../core/time/clock.js';
import * as limits from '../../../core/time/time-limits.js';
import {
  type Argument,
  destroy,
  isReplyError,
  onBytes,
  plainClient,
  send,
  withoutSecrets,
} from './ioredis.js';

/** A user name and password for Redis. */
export interface Credentials {
  username?: string;
  password?: string;
}

/** Where to connect, and as whom. */
export interface Endpoint extends RedisOptions {
  credentials?: () => Credentials | PromiseLike<Credentials>;
}

export interface ConnectionEvents {
  up(client: Redis): void;
  /** `silently`: it was not closed, but stopped answering. */
  down?(silently: boolean): void;
}

/** One try at connecting. It has no client until the credentials have come. */
interface Dial {
  readonly limit: Alarm;
  client?: Redis;
}

/** How many tries at connecting run at once: the oldest, which may only be slow, and the latest two. */
const DIALS_MAX = 3;
const SILENT = new Error('Redis stopped answering');

/**
 * A connection of our own to one address, made again whenever it breaks. A slow answer is still an answer,
 * so silence never ends it: a second one is opened beside it, and whichever answers first is kept.
 */
export class Connection {
  /** Set while it is up. */
  client: Redis | undefined;
  /** Why it is not up. */
  cause: Error = new Error('not connected yet');
  /** Breaks since the server last did useful work. */
  failures = 0;
  private readonly dials = new Set<Dial>();
  private readonly redial = new Alarm(() => this.dial());
  private readonly watch = alarmAfterReading(() => this.judgeSilence());
  /** How many commands await their answer. */
  private owed = 0;
  /** When bytes last arrived, or a later time before which none are expected. */
  private heardAt = 0;
  private silent = false;
  /** How long the first answer of the last exchange took, since a distant server is not a silent one. */
  private lastDelay = 0;
  private awaitsFirst = false;
  /** Replacements in a row that did not help. Each waits twice as long as the one before. */
  private replacements = 0;
  private closed = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly events: ConnectionEvents,
  ) {
    detached(() => this.dial());
  }

  /** Why no answer can be expected, if so. */
  problem(): Error | undefined {
    if (!this.client) return this.cause;
    return this.silent && now() - this.heardAt > limits.SILENCE ? SILENT : undefined;
  }

  /** Rejects if the connection breaks first. `blocksFor` is how long the command may rightly go unanswered. */
  call(command: string, args: Argument[] = [], blocksFor = 0): Promise<unknown> {
    const { client } = this;
    if (!client) return Promise.reject(this.broken());
    this.awaitsFirst ||= this.owed === 0;
    if (this.owed++ === 0 || blocksFor > 0) this.heardAt = Math.max(this.heardAt, now() + blocksFor);
    this.watch.by(this.heardAt + this.patience());
    return send(client, command, args).then(
      (reply) => (this.settled(client) ? reply : Promise.reject(this.broken())),
      (error: Error) => Promise.reject(this.settled(client) ? withoutSecrets(error) : this.broken()),
    );
  }

  /** The server did useful work, so the next break is worth a prompt retry. */
  proved(): void {
    this.failures = this.replacements = 0;
  }

  /** Gives the connection up, and makes another. */
  drop(cause: Error): void {
    if (!this.client) return;
    this.disconnect(cause);
    this.retry();
  }

  close(): void {
    this.closed = true;
    this.stopDialling();
    this.disconnect(new Error('the connection to Redis was closed'));
  }

  private patience(): number {
    const usual = Math.max(limits.SECOND_CONNECTION_AFTER, 1.25 * this.lastDelay);
    return Math.min(usual * 2 ** this.replacements, limits.DEFAULT_WAIT);
  }

  /** Any bytes show that the connection is alive, also those of a reply that is far from complete. */
  private heard(): void {
    const time = now();
    if (this.awaitsFirst) this.lastDelay = Math.min(time - this.heardAt, limits.REDIAL);
    this.awaitsFirst = false;
    this.heardAt = Math.max(this.heardAt, time);
    if (!this.silent) return;
    this.silent = false;
    this.stopDialling();
    this.watch.by(this.heardAt + this.patience());
  }

  /** Notes that a command has its answer. Gives `false` if that came on a connection that has been given up. */
  private settled(client: Redis): boolean {
    if (client !== this.client) return false;
    if (--this.owed === 0) this.heardAt = now();
    return true;
  }

  private judgeSilence(): void {
    if (this.owed === 0 || this.silent) return;
    const due = this.heardAt + this.patience();
    if (now() < due) return this.watch.by(due);
    this.silent = true;
    this.dial();
  }

  private dial(): void {
    if (this.dials.size === DIALS_MAX) this.abandon([...this.dials][1]);
    const limit = new Alarm(() => this.fail(dial, new Error('Redis did not accept the connection in time')));
    const dial: Dial = { limit: limit.in(this.endpoint.connectTimeout || 10_000) };
    this.dials.add(dial);
    this.redial.in(limits.REDIAL);
    this.connect(dial).catch((error: Error) => this.fail(dial, error));
  }

  private async connect(dial: Dial): Promise<void> {
    const { credentials, ...options } = this.endpoint;
    const { username = options.username, password = options.password } = (await credentials?.()) ?? {};
    if (!this.dials.has(dial)) return;
    const client = (dial.client = plainClient({ ...options, username, password }));
    const broke = (cause: Error): void =>
      client === this.client ? this.drop(cause) : this.fail(dial, cause);
    client.on('error', broke).on('close', () => broke(new Error('Redis closed the connection')));
    await client.connect();
    if (this.client) await proveUsable(client);
    if (!this.dials.delete(dial)) return;
    dial.limit.clear();
    this.stopDialling();
    if (this.client) this.replacements++;
    this.disconnect(SILENT);
    this.client = client;
    onBytes(client, () => client === this.client && this.heard());
    this.events.up(client);
  }

  private fail(dial: Dial, cause: Error): void {
    if (!this.dials.has(dial)) return;
    this.abandon(dial);
    this.cause = withoutSecrets(cause);
    this.retry();
  }

  private retry(): void {
    if (!this.closed) this.redial.by(now() + Math.min(10 * 2 ** this.failures++, limits.RETRY_LATER));
  }

  private disconnect(cause: Error): void {
    const { client, silent } = this;
    if (!client) return;
    this.client = undefined;
    this.cause = withoutSecrets(cause);
    this.owed = 0;
    this.silent = false;
    this.watch.clear();
    destroy(client);
    this.events.down?.(silent);
  }

  private stopDialling(): void {
    this.redial.clear();
    for (const dial of this.dials) this.abandon(dial);
  }

  private abandon(dial: Dial): void {
    this.dials.delete(dial);
    dial.limit.clear();
    if (dial.client) destroy(dial.client);
  }

  /** The error for a command whose connection broke. It is never a reply error, which would say that it had not run. */
  private broken(): Error {
    return new Error(this.cause.message);
  }
}

/**
 * A new connection replaces a silent one only once it has shown that it does better. An error is no proof, unless it
 * is only about PING: a server at `maxclients` accepts a connection, sends an error and hangs up.
 */
async function proveUsable(client: Redis): Promise<void> {
  try {
    await send(client, 'ping', []);
  } catch (error) {
    if (!isReplyError(error) || !/^NOPERM|unknown command/.test((error as Error).message)) throw error;
  }
}
