import { now } from '../../core/time/clock.js';
import type { LockStore } from '../../core/contract/recipe-store.js';
import { answer, type Instance } from '../../core/contract/store.js';
import { MemoryJobs } from './memory-jobs.js';
import { MemoryLock } from './memory-lock.js';
import { MemoryRates } from './memory-rates.js';
import { MemoryResults } from './memory-results.js';

const SWEEP_LEAST = 64;

/**
 * Keeps locks in this process's memory: for tests, and for an application that runs as one process.
 * Applications that are given the same instance share their locks.
 */
export class MemoryLockStore implements LockStore {
  private readonly locks = new Map<string, MemoryLock>();
  private readonly rates = new MemoryRates();
  private readonly jobs = new MemoryJobs();
  private readonly results = new MemoryResults();
  private token = 0;
  private sweepAt = SWEEP_LEAST;

  /** Called by the module. */
  connect(instance: Instance): ReturnType<LockStore['connect']> {
    return {
      open: async () => undefined,
      close: async () => this.locks.forEach((lock) => lock.abandon(instance)),
      outage: () => undefined,
      acquire: async (claim, queue) => this.on(claim.key, (lock) => lock.acquire(claim, queue, instance)),
      adopt: async (claim) => this.on(claim.key, (lock) => lock.adopt(claim, instance)),
      renew: async ({ key, id }, span, exact) => this.on(key, (lock) => lock.renew(id, span, exact)),
      release: async ({ key, id }) => this.on(key, (lock) => lock.release(id)),
      evict: async (key, id) => answer(this.on(key, (lock) => lock.evict(id))),
      force: async (key) => answer(this.on(key, (lock) => lock.force())),
      inspect: async (key) => answer(this.on(key, (lock) => lock.inspect())),
      keys: (prefix) => [...this.locks.keys()].filter((key) => key.startsWith(prefix)),
      results: this.results,
      recipes: {
        rates: this.rates,
        jobs: this.jobs.connect(instance.owner),
      },
    };
  }

  private readonly nextToken = (): number => (this.token = Math.max(this.token + 1, Date.now() * 1000));

  private on<T>(key: string, operation: (lock: MemoryLock) => T): T {
    this.sweep();
    const lock = this.locks.get(key) ?? new MemoryLock(key, this.nextToken);
    lock.advance();
    const result = operation(lock);
    lock.advance();
    if (lock.idle) this.locks.delete(key);
    else this.locks.set(key, lock);
    return result;
  }

  /** Forgets what has expired each time the store has doubled, so that it needs no timer. */
  private sweep(): void {
    if (this.locks.size < this.sweepAt) return;
    const time = now();
    for (const [key, lock] of this.locks) {
      if (lock.due <= time) lock.advance();
      if (lock.idle) this.locks.delete(key);
    }
    this.sweepAt = Math.max(2 * this.locks.size, SWEEP_LEAST);
  }
}
