import { AsyncResource } from 'node:async_hooks';

/** A longer Node timer would fire at once. */
export const TIMER_MAX = 2 ** 31 - 1;

const root = new AsyncResource('nestjs-locked');
const heap: Timed[] = [];
let timer: NodeJS.Timeout | undefined;
let timerDue = Infinity;

/** Milliseconds on the monotonic clock. Nothing here depends on the time of day. */
export function now(): number {
  return performance.now();
}

/** Runs outside the caller's call chain, so that it neither sees nor retains that chain's locks. */
export function detached<T>(work: () => T): T {
  return root.runInAsyncScope(work);
}

/** Something with one alarm. All alarms share a heap and a single Node timer, which keeps a lease small. */
export abstract class Timed {
  due = Infinity;
  slot = -1;

  abstract wake(): void;

  wakeAt(due: number): void {
    if (due === Infinity) return this.sleep();
    this.due = due;
    place(this, this.slot < 0 ? heap.length : this.slot);
    if (due < timerDue) arm();
  }

  wakeBy(due: number): void {
    if (due < this.due) this.wakeAt(due);
  }

  sleep(): void {
    if (this.slot < 0) return;
    const last = heap.pop()!;
    if (last !== this) place(last, this.slot);
    this.slot = -1;
    this.due = Infinity;
    if (heap.length === 0) disarm();
  }
}

export class Alarm extends Timed {
  constructor(readonly wake: () => void) {
    super();
  }

  in(delay: number): this {
    this.wakeAt(now() + delay);
    return this;
  }
}

export function delay(span: number): Promise<void> {
  return new Promise((resolve) => new Alarm(resolve).in(span));
}

/** Waits, off the hot path, until `done` holds or `span` has passed; gives `done`'s last word. */
export async function until(done: () => boolean, span: number): Promise<boolean> {
  const end = now() + span;
  while (!done()) {
    if (now() >= end) return false;
    await delay(10);
  }
  return true;
}

function place(item: Timed, from: number): void {
  let slot = from;
  while (slot > 0 && heap[(slot - 1) >> 1].due > item.due) {
    const parent = (slot - 1) >> 1;
    (heap[slot] = heap[parent]).slot = slot;
    slot = parent;
  }
  for (let child = 2 * slot + 1; child < heap.length; child = 2 * slot + 1) {
    if (child + 1 < heap.length && heap[child + 1].due < heap[child].due) child++;
    if (heap[child].due >= item.due) break;
    (heap[slot] = heap[child]).slot = slot;
    slot = child;
  }
  (heap[slot] = item).slot = slot;
}

function disarm(): void {
  clearTimeout(timer);
  timerDue = Infinity;
}

function arm(): void {
  disarm();
  if (heap.length === 0) return;
  timerDue = heap[0].due;
  const span = Math.min(Math.max(Math.ceil(timerDue - now()), 1), TIMER_MAX);
  timer = detached(() => setTimeout(fire, span));
}

function fire(): void {
  const time = now();
  try {
    while (heap.length > 0 && heap[0].due <= time) {
      const item = heap[0];
      item.sleep();
      item.wake();
    }
  } finally {
    arm();
  }
}
