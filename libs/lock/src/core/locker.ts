import { Acquisition, type LockRequest } from './acquisition.js';
import { innermost, within } from './chain.js';
import { Desk } from './desk.js';
import { LockLostError } from './errors.js';
import { Hold } from './hold.js';
import type { LockedWork } from './lock.js';
import type { Log } from './log.js';
import type { Settings } from './options.js';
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
    this.check(request.settings);
    if (this.opened) return new Acquisition(this.desk, request).run();
    return this.open().then(() => this.acquire(request));
  }

  async run<T>(hold: Hold, work: LockedWork<T>): Promise<T> {
    let result: T;
    try {
      result = await within(hold, work, hold);
    } catch (error) {
      await hold.release();
      throw error;
    }
    const releasedByWork = hold.ended;
    if (await hold.release()) return result;
    if (releasedByWork && !hold.loss) return result;
    const loss = hold.loss ?? hold.report(hold.key, new Error('Redis no longer had it'));
    throw new LockLostError(loss.key, loss.cause, result);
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
    let running = [...this.desk.holders.values()].filter((holder) => holder.drains);
    await until(() => (running = running.filter((holder) => holder.active)).length === 0, timeout);
    for (const holder of running) holder.revoke('its work outlasted `shutdownTimeout`');
  }

  async close(timeout: number): Promise<void> {
    const { desk } = this;
    desk.refusing = true;
    for (const waiter of desk.waiters.values()) waiter.refuse(new Error('the application is shutting down'));
    await this.drain(timeout);
    await until(() => desk.releasing === 0, RELEASE_PATIENCE);
    desk.closed = true;
    for (const holder of desk.holders.values()) holder.abandon();
    this.opened = true;
    this.opening ??= Promise.resolve();
    desk.store.close();
  }
}
