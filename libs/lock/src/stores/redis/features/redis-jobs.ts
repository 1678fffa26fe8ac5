import { now } from '../../../core/time/clock.js';
import type {
  JobState,
  JobStore,
  RunReport,
  TurnRequest,
  TurnState,
} from '../../../core/contract/recipe-store.js';
import { type Answer, answer, type Claim, type LastWrite, type Reply } from '../../../core/contract/store.js';
import { OUT_OF_TOUCH } from '../../../core/time/time-limits.js';
import { type KnownTurn, KnownTurns } from '../recovery/known-turns.js';
import type { PutRecordBack } from '../recovery/put-back.js';
import type { Context, Operation, Outcome } from '../batching/operation.js';
import { JOBS, OUTCOMES, TURN_STATES } from '../scripts/jobs.js';
import { onlyIfHeld, thenRelease } from './beside-lock.js';

type Part = Pick<Operation, 'action' | 'id' | 'expiresAt' | 'keepFor'>;

const nothing = (): void => undefined;

/** The turns and runs of jobs in Redis. */
export class RedisJobs implements JobStore {
  private readonly known = new KnownTurns();

  /** `scan` gives the names of the hashes that match a pattern. */
  constructor(
    private readonly context: Context,
    private readonly scan: (pattern: string) => AsyncIterable<string>,
  ) {}

  turn(
    { key, id, per, slack, tick, age, scheduled }: TurnRequest,
    takes: boolean,
    expiresAt: number,
    ifHeld?: Claim,
  ): Reply<Answer<TurnState>> {
    const action = `turn ${per} ${slack} ${tick} ${age} ${Number(takes)}`;
    const keepFor = takes ? per + slack : undefined;
    const operation = this.operation(key, { action, id, expiresAt, keepFor }, (outcome) => {
      const [number, taker, left, ...mark] = outcome as [number, string?, ...number[]];
      const state = TURN_STATES[number];
      // A look may find this call's own turn after that was confirmed or given back, and must not undo either.
      if (taker && (takes || state === 'spent')) {
        const turn = {
          key,
          id: taker,
          mark: mark.join(' '),
          end: now() + left,
          confirmed: state === 'spent',
        };
        this.known.add(turn, scheduled);
      }
      return state;
    });
    return this.context.submit(onlyIfHeld(operation, this.context.names, ifHeld));
  }

  confirm(key: string, id: string): Reply<Answer<void>> {
    const turn = this.known.get(key);
    if (turn?.id === id) turn.confirmed = true;
    return this.submit(key, { action: 'confirm', id }, nothing);
  }

  giveBack(key: string, id: string): Reply<Answer<void>> {
    if (this.known.get(key)?.id === id) this.known.delete(key);
    return this.submit(key, { action: 'giveBack', id }, nothing);
  }

  /**
   * After a loss of data, puts back the turns that this instance knows of. After a flush it puts back only the turns
   * that a scheduler took, since test suites flush Redis in order to run a job again.
   */
  async restore(flushed: boolean, putBack: PutRecordBack): Promise<void> {
    const giveUpAt = now() + OUT_OF_TOUCH;
    const restoreOne = (turn: KnownTurn): Promise<unknown> => {
      const { key, id, mark, end } = turn;
      return putBack(
        this.context.names.once(key),
        () => now() < Math.min(end, giveUpAt) && this.known.get(key)?.id === id,
        () => {
          const action = `putBack ${Number(turn.confirmed)} ${mark}`;
          return this.submit(key, { action, id, keepFor: Math.ceil(end - now()) }, nothing);
        },
      );
    };
    await Promise.all(this.known.all(flushed).map(restoreOne));
  }

  record({ key, id, outcome, age, nextIn, keepFor }: RunReport, releases?: Claim): Reply<LastWrite<void>> {
    const action = `record ${OUTCOMES.indexOf(outcome)} ${age} ${nextIn} ${keepFor}`;
    const operation = this.operation(key, { action, id, keepFor }, nothing);
    return this.context.submit(thenRelease(operation, this.context.names, releases));
  }

  inspect(key: string): Reply<Answer<JobState | undefined>> {
    return this.submit(key, { action: 'inspect', id: '' }, (fields) => {
      const [id, owner, ...numbers] = fields as string[];
      if (!id) return undefined;
      const [startedAt, endedAt, outcome, nextAt] = numbers.map(Number);
      const times = { startedAt, endedAt: endedAt || undefined, nextAt: nextAt || undefined };
      return { key, id, owner, outcome: OUTCOMES[outcome], ...times };
    });
  }

  async *keys(prefix: string): AsyncIterable<string> {
    const { names } = this.context;
    for await (const name of this.scan(names.oncePattern(prefix))) yield name.slice(names.once('').length);
  }

  private submit<T>(key: string, part: Part, read: (outcome: Outcome) => T): Reply<Answer<T>> {
    return this.context.submit(this.operation(key, part, read));
  }

  private operation<T>(key: string, part: Part, read: (outcome: Outcome) => T): Operation<Answer<T>> {
    const decode = (outcome: Outcome): Answer<T> => answer(read(outcome));
    return { ...part, script: JOBS, key: this.context.names.once(key), decode };
  }
}
