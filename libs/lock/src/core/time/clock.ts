import { AsyncResource } from 'node:async_hooks';

/** A longer Node timer would fire at once. */
const TIMER_MAX = 2 ** 31 - 1;

const root = new AsyncResource('nestjs-locked');

/** Milliseconds on the monotonic clock. Nothing here depends on the time of day. */
export function now(): number {
  return performance.now();
}

/** Runs outside the caller's async context, so that it neither sees nor retains what is in it. */
export function detached<T>(work: () => T): T {
  return root.runInAsyncScope(work);
}

/** A timer that can be moved, never rings early, and takes any span. */
export class Alarm {
  /** `Infinity` while it is not set. */
  due = Infinity;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly ring: () => void,
    private readonly keepsNodeAlive = true,
  ) {}

  at(due: number): this {
    this.clear();
    if (due === Infinity) return this;
    this.due = due;
    const span = Math.min(Math.max(Math.ceil(due - now()), 1), TIMER_MAX);
    this.timer = detached(() => setTimeout(() => this.fire(), span));
    if (!this.keepsNodeAlive) this.timer.unref();
    return this;
  }

  in(span: number): this {
    return this.at(now() + span);
  }

  /** Brings it forward, but never puts it off. */
  by(due: number): void {
    if (due < this.due) this.at(due);
  }

  clear(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
    this.due = Infinity;
  }

  private fire(): void {
    if (now() < this.due) return void this.at(this.due);
    this.due = Infinity;
    this.ring();
  }
}

/**
 * An alarm that rings only once Node has read its sockets. After this process was blocked, the answer that it seems to
 * lack may be waiting in one. Routine requests use it too: Node 20 reads no socket while timers keep coming due, so
 * sending them from a timer would let work that yields with `setTimeout` block again, with a renewal's answer unread.
 */
export function alarmAfterReading(ring: () => void): Alarm {
  return new Alarm(() => setImmediate(ring));
}

/** Lets a loop sleep until a time, or until it is woken. */
export class Sleeper {
  private resume: (() => void) | undefined;
  private alarm: Alarm | undefined;

  constructor(private readonly alarmFor?: (ring: () => void) => Alarm) {}

  until(time: number): Promise<void> {
    return new Promise((resolve) => {
      this.resume = resolve;
      const ring = (): void => this.wake();
      (this.alarm ??= this.alarmFor?.(ring) ?? new Alarm(ring)).at(time);
    });
  }

  /** Does nothing if it is not asleep. */
  wake(): void {
    this.alarm?.clear();
    this.resume?.();
    this.resume = undefined;
  }
}

export function sleep(span: number): Promise<void> {
  return new Promise((resolve) => new Alarm(resolve).in(span));
}

/** Gives what `promise` gives, or `fallback` once `span` has passed. */
export function orAfter<T>(promise: Promise<T>, span: number, fallback: T): Promise<T> {
  return new Promise((resolve, reject) => {
    const alarm = new Alarm(() => resolve(fallback)).in(span);
    promise.then(
      (value) => {
        alarm.clear();
        resolve(value);
      },
      (error: unknown) => {
        alarm.clear();
        reject(error);
      },
    );
  });
}

/** Polls until `done` holds or `span` has passed. For start-up and shutdown, where a few milliseconds cost nothing. */
export async function pollUntil(done: () => boolean, span: number): Promise<void> {
  const end = now() + span;
  while (!done() && now() < end) await sleep(10);
}
