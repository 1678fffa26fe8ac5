import type { RedisOptions } from 'ioredis';
import { Alarm, now } from '../../core/timed.js';
import { Connection, isReplyError } from './connection.js';
import { type Context, type Operation, type ServerState, SetupError } from './context.js';
import { Handshake, type Memory, setupError } from './handshake.js';
import { Listener } from './listener.js';
import { QUIET } from './operations.js';
import { Outbox, type Peer, type Redirect } from './outbox.js';
import type { Welcome } from './scripts/hello.js';
import { sweep } from './sweep.js';

const PULSE = 1000;

export interface Placement {
  readonly memory: Memory;
  /** Set on Cluster, where the keys of one call must share a slot. */
  readonly redirect?: Redirect;
  /** The key in which this server's clients share what they know. */
  recordKey(): string | undefined;
}

/** One primary: whether it may be believed, which history it is in, and the way to it. */
export class Server implements ServerState, Peer {
  readonly address: string;
  readonly connection: Connection;
  /** Under Sentinel and Cluster, until when others vouch that it is the primary. */
  trustedUntil: number;
  /** The last argument that all batches share. */
  terms = '';
  replid = '';
  private readonly listener: Listener;
  private readonly handshake: Handshake;
  private readonly outbox: Outbox;
  private readonly pulse = new Alarm(() => void this.greet());
  /** The history is known, on the present connection. */
  private greeted = false;
  private greeting = false;
  /** The local time from which the history has been what it is now. */
  private steadySince = Infinity;
  private unsafe: SetupError | undefined;
  private sweeping = false;
  private closed = false;

  constructor(
    private readonly context: Context,
    options: RedisOptions,
    readonly placement: Placement,
  ) {
    this.address = options.path ?? `${options.host}:${options.port}`;
    this.trustedUntil = placement.memory.overlap > 0 ? -Infinity : Infinity;
    this.connection = new Connection(options, { up: () => void this.greet(), down: () => this.doubt() });
    this.listener = new Listener(context, options, (after) => after >= this.steadySince && !this.problem());
    this.handshake = new Handshake(context, this.connection, placement.memory);
    this.outbox = new Outbox(context, this, placement.redirect);
  }

  get listening(): boolean {
    return this.listener.listening;
  }

  /** Start-up has nothing more to wait for here. */
  get ready(): boolean {
    return this.listener.settled && !this.problem();
  }

  get identity(): string | undefined {
    return this.handshake.welcome?.history.run;
  }

  get offset(): number {
    return this.handshake.offset;
  }

  set offset(offset: number) {
    this.handshake.offset = offset;
  }

  /** Why nothing can be sent now. */
  obstacle(): Error | undefined {
    const { client, failures, cause } = this.connection;
    if (!client || (failures > 0 && !this.greeted)) return setupError(cause) ?? cause;
    if (!this.greeted) return new Error('Redis has not answered yet');
    return this.trusted()
      ? undefined
      : new Error(`nobody confirms that ${this.address} is still the primary`);
  }

  /** Why no lock can be granted now. */
  problem(): Error | undefined {
    return this.obstacle() ?? this.unsafe ?? (this.quietFor() > 0 ? QUIET : undefined);
  }

  refusal(): Error | undefined {
    return this.unsafe;
  }

  trusted(): boolean {
    return this.trustedUntil === Infinity || now() < this.trustedUntil;
  }

  trust(until: number): void {
    const was = this.trusted();
    this.trustedUntil = Math.max(this.trustedUntil, until);
    if (was || !this.trusted()) return;
    if (!this.greeted) void this.greet();
    this.outbox.flush();
  }

  quietFor(): number {
    const until = this.handshake.welcome?.history.quietUntil;
    return until ? Math.max(Math.ceil(until - this.offset - now()), 0) + 10 : 0;
  }

  overlapFor(): number {
    const until = this.handshake.welcome?.history.overlapUntil;
    return until ? Math.max(until - this.offset - now(), 0) : 0;
  }

  receive(news: string): void {
    this.listener.receive(news);
  }

  submit(operation: Operation): void {
    this.outbox.add(operation);
  }

  /** Sends nothing more until the history has been checked. */
  doubt(): void {
    this.greeted = false;
    this.steadySince = Infinity;
    void this.greet();
  }

  close(): void {
    this.closed = true;
    this.pulse.sleep();
    this.connection.close();
    this.listener.close();
    this.outbox.close();
  }

  private async greet(): Promise<void> {
    const client = this.connection.client;
    if (!client || this.greeting || !this.trusted()) {
      if (!this.closed) this.pulse.in(this.greeting ? 10 : PULSE);
      return;
    }
    this.greeting = true;
    const before = this.handshake.welcome;
    try {
      const welcome = await this.handshake.greet(this.placement.recordKey()).catch((error: Error) => {
        if (!/^(MOVED|ASK) /.test(error.message)) throw error;
        return this.handshake.greet(undefined);
      });
      this.welcomed(welcome, before, client === this.connection.client);
    } catch (error) {
      if (isReplyError(error) && client === this.connection.client) this.connection.drop(error as Error);
    } finally {
      this.greeting = false;
    }
    this.listener.ping();
    if (!this.closed) this.pulse.in(this.greeted ? Math.min(this.quietFor() || PULSE, PULSE) : 10);
  }

  private welcomed(welcome: Welcome, before: Welcome | undefined, connected: boolean): void {
    const { host } = this.context;
    const { quietUntil, replid } = welcome.history;
    // A key with an expiry can be evicted under volatile-*. Deadlines are in the hash, so it needs none.
    const expires = welcome.policy === 'noeviction' || welcome.policy.startsWith('allkeys');
    const resumed = !this.greeted || (quietUntil === 0 && before?.history.quietUntil !== 0);
    this.terms = `${expires ? 'e' : 'p'} ${quietUntil} ${host.client} ${host.owner} ${this.listener.channel}`;
    this.replid = replid.slice(0, 12);
    this.unsafe = this.judge(welcome);
    this.greeted = connected;
    if (resumed || welcome.changed) this.steadySince = Math.floor(now());
    this.connection.proved();

    if (welcome.changed || (before && before.policy !== welcome.policy)) host.reassert();
    else if (resumed) host.poll();
    this.outbox.flush();
    if (welcome.sweep && !expires && !this.sweeping) {
      this.sweeping = true;
      void sweep(this.context, this.connection).then(() => (this.sweeping = false));
    }
  }

  private judge({ cluster, limited, policy }: Welcome): SetupError | undefined {
    if (cluster && !this.placement.redirect) {
      return new SetupError(
        `nestjs-locked: ${this.address} is part of a Redis Cluster; pass an ioredis \`Cluster\` as \`redis\``,
      );
    }
    if (!limited || !policy.startsWith('allkeys') || this.context.allowEviction) return undefined;
    return new SetupError(
      `nestjs-locked: the maxmemory-policy of ${this.address} is ${policy}, so Redis may evict a held lock. ` +
        'Set it to noeviction or a volatile-* policy, or accept that risk with `allowEviction: true`',
    );
  }
}
