import { AsyncLocalStorage } from 'node:async_hooks';

/** One link of a call chain: a held lock, or a request on its way to a decorated method. */
export interface Frame {
  parent: Frame | undefined;
  readonly live: boolean;
}

const storage = new AsyncLocalStorage<Frame>();

/** The innermost live frame. Unlinks dead ones, or work that keeps starting more work would retain them all. */
export function innermost(): Frame | undefined {
  const first = firstLive(storage.getStore());
  for (let frame = first; frame; frame = frame.parent) frame.parent = firstLive(frame.parent);
  return first;
}

export function within<A, T>(frame: Frame, work: (argument: A) => T, argument: A): T {
  return storage.run(frame, work, argument);
}

function firstLive(from: Frame | undefined): Frame | undefined {
  let frame = from;
  while (frame && !frame.live) frame = frame.parent;
  return frame;
}
