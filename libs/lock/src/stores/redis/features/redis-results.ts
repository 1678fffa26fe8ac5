import type { ResultStore, Saved, StoredResult } from '../../../core/result-store.js';
import { type Answer, answer, type Reply } from '../../../core/store.js';
import type { Context, Outcome } from '../batching/operation.js';
import { RESULTS } from '../scripts/results.js';

/** A larger result goes in a script call of its own, so that no call holds Redis for long. */
const BULKY = 16_384;

/** Remembered results in Redis. */
export class RedisResults implements ResultStore {
  /** `replicated` says whether the server of that name has passed that run's result on, if it has a replica. */
  constructor(
    private readonly context: Context,
    private readonly replicated: (name: string, runId: string) => Promise<boolean>,
  ) {}

  read(key: string, beforeRun: boolean, expiresAt: number): Reply<Answer<StoredResult | undefined>> {
    const action = beforeRun ? 'readBeforeRun' : 'read';
    return this.context.submit({
      script: RESULTS,
      key: this.context.names.result(key),
      action,
      id: '',
      expiresAt,
      decode,
    });
  }

  async save(key: string, given: StoredResult, keep: number, stale = false): Reply<Answer<Saved>> {
    const name = this.context.names.result(key);
    const text = `${given.id} ${given.fingerprint} ${given.body}`;
    const action = `save ${keep} ${Number(stale)}`;
    const operation = {
      script: RESULTS,
      key: name,
      action,
      id: text,
      keepFor: keep,
      alone: text.length > BULKY,
      decode,
    };
    const earlier = await this.context.submit(operation);
    if (earlier.status !== 'ok') return earlier;
    const result = earlier.value ?? given;
    return answer({ result, replicated: await this.replicated(name, result.id) });
  }
}

function decode(outcome: Outcome): Answer<StoredResult | undefined> {
  if (typeof outcome === 'number') return answer(undefined);
  const [id, fingerprint, body] = (outcome[0] as string).split(' ');
  return answer({ id, fingerprint, body });
}
