import { printable } from '../core/log.js';
import type { JobState } from '../core/contract/recipe-store.js';
import type { LockState } from '../core/contract/store.js';
import type { ListedLock, LockService } from '../nest/lock.service.js';
import { Names } from '../stores/redis/names.js';
import { findResult } from './results.js';
import { limitDetails, limitsOf } from './limits.js';
import { details, jobTable, table } from './table.js';

export interface Output {
  data: unknown;
  text: string;
  failed?: boolean;
}

type Command = (locks: LockService, key: string, prefix: string) => Promise<Output>;

/** The commands that work on locks and jobs. */
export const COMMANDS: Record<string, Command> = {
  async ls(locks, start) {
    const data: ListedLock[] = [];
    for await (const lock of locks.list(start)) data.push(lock);
    data.sort((one, other) => other.waiting - one.waiting || one.key.localeCompare(other.key));
    const none = start ? `No lock in use begins with "${printable(start)}".` : 'No locks are in use.';
    return { data, text: data.length > 0 ? table(data) : none };
  },
  async show(locks, key, prefix) {
    const data = { key, ...(await locks.inspect(key)) };
    if (inUse(data)) return { data, text: details(data) };
    // A quorum has no limits, and a Redis user may not be allowed to SCAN. Neither must fail the command.
    const limits = await limitsOf(locks, key).catch(() => undefined);
    if (limits) return { data: { ...data, ...limits }, text: limitDetails(key, limits) };
    const meant = await meantKey(locks, key, prefix);
    const { result, text = '' } = (await findResult(locks, key)) ?? {};
    return { data: { ...data, meant, result }, text: `"${printable(key)}" is free.${hint(meant)}${text}` };
  },
  async forget(locks, key) {
    const forgotten = await locks.forgetResult(key);
    const text = forgotten
      ? `Forgot the result of "${printable(key)}". The next call with that key runs again.`
      : `No result of "${printable(key)}" was found.`;
    return { data: { key, forgotten }, text, failed: !forgotten };
  },
  async jobs(locks, start) {
    const data: JobState[] = [];
    for await (const job of locks.listJobs(start)) data.push(job);
    data.sort((one, other) => one.key.localeCompare(other.key));
    return { data, text: data.length > 0 ? jobTable(data) : 'No job has run lately.' };
  },
  async release(locks, key, prefix) {
    if (await locks.forceRelease(key)) {
      const text = `Told the holders of "${printable(key)}" to stop. It passes on when they leave or their lease ends.`;
      return { data: { key, released: true }, text };
    }
    const meant = await meantKey(locks, key, prefix);
    const text = `No holder of "${printable(key)}" was found.${hint(meant)}`;
    return { data: { key, released: false, meant }, text, failed: true };
  },
};

/** The lock in use that an operator may have meant, by its name in Redis, its job's key or its idempotency key. */
async function meantKey(locks: LockService, key: string, prefix: string): Promise<string | undefined> {
  const unprefixed = prefix && key.startsWith(prefix) ? new Names(prefix).keyOf(key) : undefined;
  for (const guess of [unprefixed, `run-once:${key}`, `idempotent:${key}`]) {
    // A guess that is no valid key, or gets no answer, must not fail the command.
    const state = guess && (await locks.inspect(guess).catch(() => undefined));
    if (state && inUse(state)) return guess;
  }
  return undefined;
}

function hint(meant: string | undefined): string {
  return meant ? ` Did you mean "${printable(meant)}", which is in use?` : '';
}

function inUse({ holders, waiting }: LockState): boolean {
  return holders.length + waiting > 0;
}
