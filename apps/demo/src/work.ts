import { setTimeout } from 'node:timers/promises';

/** When work began and ended, in milliseconds since 1970. */
export interface Span {
  began: number;
  ended: number;
}

/** Pretends to work. Like real work under a lock, it stops when the lock's signal fires. */
export async function work(milliseconds: number, signal?: AbortSignal): Promise<Span> {
  const began = Date.now();
  await setTimeout(milliseconds, undefined, { signal }).catch(() => signal?.throwIfAborted());
  return { began, ended: Date.now() };
}
