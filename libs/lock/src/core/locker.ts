import { Acquisition, type LockRequest } from './acquisition.js';
import { innermost } from './chain.js';
import { Desk } from './desk.js';
import { Hold } from './hold.js';
import type { LockedWork } from './lock.js';
import type { Log } from './log.js';
import type { Settings } from './options.js';
import { perform } from './perform.js';
import type { Answer, Feature, LockStore, Reply, StoreSession } from './store.js';
import { until } from './timed.js';

const RELEASE_PATIENCE = 1500;

/** Takes locks from one store and runs work under them, from start-up to shutdown. */
export class Locker {
  readonly desk: Desk;
  private opening: Promise<void> | undefined;
  private opened = false;

  constructor(
    store: LockStore,
    readonly defaults: Settings,
    readonly log: Log,
  ) {
    this.desk = new Desk(store, log, defaults.ttl);
  }

  /** Whoever needs the store first opens it: another module's hook can run before ours. */
  open(): Promise<void> {
    const { store } = this.desk;
    return (this.opening ??= store.open().then(
      () => void (this.opened = true),
      (error: unknown) => {
        store.close();
        throw error;
      },
    ));
  }

  require(feature: Feature): void {
    if (!this.desk.store.lacks.includes(feature)) return;
    throw new TypeError(
      `nestjs-locked: \`${feature}\` cannot be kept on a \`quorum\`, whose servers count separately. Use \`redis\``,
    );
  }

  check({ limit }: Settings): void {
    if (limit > 1 && limit < Infinity) this.require('limit');
  }

  acquire(request: LockRequest): Promise<Hold> {
    return new Promise((resolve, reject) => this.take(request, resolve, reject));
  }

  /** Runs `work` under a lock that is held already, and releases it. */
  run<T>(hold: Hold, work: LockedWork<T>): Promise<T> {
    return new Promise((resolve, reject) => perform(hold, work, resolve, reject));
  }

  /** May throw, so call it inside a promise's executor. */
  take(request: LockRequest, granted: (hold: Hold) => void, refused: (error: unknown) => void): void {
    this.check(request.settings);
    if (this.opened) new Acquisition(this.desk, request).run(granted, refused);
    else
      this.open()
        .then(() => this.take(request, granted, refused))
        .catch(refused);
  }

  current(): Hold | undefined {
    for (let frame = innermost(); frame; frame = frame.parent) {
      if (frame instanceof Hold && frame.desk === this.desk && !frame.ended) return frame;
    }
    return undefined;
  }

  async ask<T>(
    key: string,
    send: (store: StoreSession, reply: Reply<Answer<T>>) => void,
    idempotent = true,
  ): Promise<T> {
    if (!this.opened) await this.open();
    return this.desk.ask<T>(key, (reply) => send(this.desk.store, reply), idempotent);
  }

  /** Waits for the work that is running now. What outlasts `timeout` is told, and its lease runs out. */
  async drain(timeout: number): Promise<void> {
    let running = this.desk.holders.values().filter((holder) => holder.drains);
    await until(() => (running = running.filter((holder) => holder.active)).length === 0, timeout);
    for (const holder of running) holder.revoke('its work outlasted `shutdownTimeout`');
    // Responses follow their releases, and Nest closes the HTTP server next.
    await until(() => this.desk.releasing === 0, RELEASE_PATIENCE);
  }

  async close(timeout: number): Promise<void> {
    const { desk } = this;
    desk.refusing = true;
    for (const waiter of desk.waiters.values()) waiter.refuse(new Error('the application is shutting down'));
    await this.drain(timeout);
    desk.closed = true;
    for (const holder of desk.holders.values()) holder.abandon();
    this.opened = true;
    this.opening ??= Promise.resolve();
    desk.store.close();
  }
}
