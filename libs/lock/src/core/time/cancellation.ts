import type { Subscription } from 'rxjs';

export type Cancel = (reason: unknown) => void;

/** A reason to stop waiting. Lighter than an `AbortSignal`, which costs too much to make for each request. */
export interface Cancellation {
  throwIfCancelled(): void;
  /** Gives the function that stops watching. */
  watch(cancel: Cancel): () => void;
}

/** A cancellation that its owner sets off. */
export class Canceller implements Cancellation {
  private outcome: { reason: unknown } | undefined;
  private readonly watchers = new Set<Cancel>();

  cancel(reason: unknown): void {
    this.outcome ??= { reason };
    for (const cancel of this.watchers) cancel(reason);
  }

  throwIfCancelled(): void {
    if (this.outcome) throw this.outcome.reason;
  }

  watch(cancel: Cancel): () => void {
    this.watchers.add(cancel);
    return () => this.watchers.delete(cancel);
  }
}

const watchers = new WeakMap<AbortSignal, Set<Cancel>>();

function relay(this: AbortSignal): void {
  for (const cancel of watchers.get(this) ?? []) cancel(this.reason);
}

/** However many calls share a signal, it carries one listener. */
export function fromSignal(signal: AbortSignal): Cancellation {
  return {
    throwIfCancelled: () => signal.throwIfAborted(),
    watch(cancel) {
      const all = watchers.get(signal) ?? new Set();
      watchers.set(signal, all.add(cancel));
      if (all.size === 1) signal.addEventListener('abort', relay);
      return () => {
        if (all.delete(cancel) && all.size === 0) signal.removeEventListener('abort', relay);
      };
    },
  };
}

const UNSUBSCRIBED = 'The subscriber left before the lock was granted';

export function fromSubscription(subscription: Subscription): Cancellation {
  return {
    throwIfCancelled() {
      if (subscription.closed) throw new Error(UNSUBSCRIBED);
    },
    watch(cancel) {
      const teardown = (): void => cancel(new Error(UNSUBSCRIBED));
      subscription.add(teardown);
      return () => subscription.remove(teardown);
    },
  };
}

export function either(one?: Cancellation, other?: Cancellation): Cancellation | undefined {
  if (!one || !other) return one ?? other;
  return {
    throwIfCancelled() {
      one.throwIfCancelled();
      other.throwIfCancelled();
    },
    watch(cancel) {
      const stops = [one.watch(cancel), other.watch(cancel)];
      return () => stops.forEach((stop) => stop());
    },
  };
}
