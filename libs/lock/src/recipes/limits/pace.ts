// Runs a paced call's work in its turn, and keeps its places for as long as the work, or its stream, goes on.
import { finished, Readable, Stream as NodeStream } from 'node:stream';
import { isGeneratorObject } from 'node:util/types';
import { Alarm } from '../../core/time/clock.js';
import { LockLostError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { isStream, lockedStream, type RunLocked, type Stream } from '../../core/holding/streams.js';
import { SUBSCRIBER_WAIT } from '../../core/time/time-limits.js';
import { type PacedCall, takeTurn } from './take-turn.js';
import type { HeldTurn } from './turn.js';

type Work<T> = (turn: HeldTurn) => T | PromiseLike<T>;

export interface PaceRequest extends PacedCall {
  /** A stream that the work returns frees its places as soon as it is unsubscribed. */
  readonly freesOnUnsubscribe?: boolean;
}

export async function pace<T>(manager: LockManager, request: PaceRequest, work: Work<T>): Promise<T> {
  return runTurn(manager, request, await takeTurn(manager, request), work);
}

/** The work's own error wins over a loss of its places. */
async function runTurn<T>(
  manager: LockManager,
  request: PaceRequest,
  turn: HeldTurn,
  work: Work<T>,
): Promise<T> {
  const { places } = turn;
  let result: T;
  try {
    let returned: unknown;
    result = await places.within(() => Promise.resolve((returned = work(turn))));
    // Work that gives a generator only after it has awaited something may have sent its request already.
    if (isStream(result))
      return keepForSubscriber(manager, request, turn, result, isGeneratorObject(returned)) as T;
  } catch (error) {
    await turn.end();
    throw error;
  }
  if (result instanceof NodeStream || result instanceof ReadableStream) {
    keepWhileRead(request, turn, result);
    return result;
  }
  await turn.end();
  if (turn.guardsPlaces && places.loss) throw new LockLostError(request.key, places.loss.cause, result);
  return result;
}

/** A stream that has no reader never ends, as when `pipe` lets go of it because its client has left. */
function keepWhileRead(request: PaceRequest, turn: HeldTurn, stream: NodeStream | ReadableStream): void {
  const { ttl } = request.terms.settings;
  const check = new Alarm(() => {
    if (hasReader(stream)) return void check.in(ttl);
    abandon(request, turn, 'nobody reads its stream');
  }, false).in(ttl);
  finished(stream as unknown as NodeJS.ReadableStream, () => {
    check.clear();
    void turn.end();
  });
}

function hasReader(stream: NodeStream | ReadableStream): boolean {
  if (stream instanceof ReadableStream) return stream.locked;
  if (!(stream instanceof Readable) || stream.readableFlowing) return true;
  return stream.listenerCount('data') + stream.listenerCount('readable') > 0;
}

/** The first subscriber gets the turn, if it comes soon. Any other, such as a retry, waits for a turn of its own. */
function keepForSubscriber(
  manager: LockManager,
  request: PaceRequest,
  turn: HeldTurn,
  stream: Stream,
  nothingSent: boolean,
): Stream {
  const unclaimed = new Alarm(() => {
    if (!nothingSent) return abandon(request, turn, 'nobody subscribed to its stream in time');
    turn.takeBack();
    void turn.end();
  }).in(SUBSCRIBER_WAIT);
  const run: RunLocked = async (work, cancellation) => {
    const kept = unclaimed.due < Infinity;
    unclaimed.clear();
    const own = kept ? turn : await takeTurn(manager, { ...request, cancellation });
    turn.continueIn(own);
    return runTurn(manager, request, own, ({ places }) => work(places));
  };
  return lockedStream(stream, run, request.freesOnUnsubscribe ? 0 : request.terms.settings.ttl);
}

/** The signal closes whatever request the work has left open, before the next call gets its places. */
function abandon({ key }: PaceRequest, turn: HeldTurn, why: string): void {
  turn.places.interrupt(new LockLostError(key, new Error(why)));
  void turn.end();
}
