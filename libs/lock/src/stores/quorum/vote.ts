import { type Failure, failure, type Reply, type StoreSession } from '../../core/store.js';
import { Alarm, now } from '../../core/timed.js';

/** How long stragglers get once a majority has answered without agreeing. */
export const STRAGGLER_WAIT = 50;

interface Status {
  readonly status: string;
}

type Ask<T> = (member: StoreSession, hear: Reply<T>) => void;

/** Gives the verdict as soon as there is one, which there must be once the asking is `over`. */
type Decide<T> = (heard: (T | Failure)[], over: boolean) => T | Failure | undefined;

export function majorityOf(members: readonly unknown[]): number {
  return Math.floor(members.length / 2) + 1;
}

export function having<T extends Status, S extends T['status']>(
  answers: T[],
  status: S,
): (T & { status: S })[] {
  return answers.filter((answer): answer is T & { status: S } => answer.status === status);
}

export function noMajority(heard: Status[]): Failure {
  const [first] = having(heard, 'unavailable') as Failure[];
  return failure(new Error('no majority of the servers agreed', { cause: first?.cause }), true);
}

/** Asks every member, and waits for no more of them than `decide` needs. */
export function vote<T extends Status>(
  members: readonly StoreSession[],
  ask: Ask<T>,
  decide: Decide<T>,
  reply: Reply<T>,
  patience = STRAGGLER_WAIT,
): void {
  const heard: (T | Failure)[] = [];
  let answers = 0;
  let decided = false;
  const attempt = (over: boolean): void => {
    const verdict = decide(heard, over);
    if (!verdict) return;
    decided = true;
    stragglers.sleep();
    reply(verdict);
  };
  const stragglers = new Alarm(() => attempt(true));
  const hear: Reply<T> = (answer) => {
    if (decided) return;
    heard.push(answer);
    if (answer.status !== 'unavailable') answers++;
    attempt(heard.length === members.length);
    if (!decided && answers >= majorityOf(members)) stragglers.wakeBy(now() + patience);
  };
  for (const member of members) ask(member, hear);
}

/** Combines the answers of the first majority to give one. */
export function fromMajority<T extends Status>(
  members: readonly StoreSession[],
  ask: Ask<T>,
  combine: (answers: T[]) => T,
  reply: Reply<T>,
): void {
  const decide: Decide<T> = (heard, over) => {
    const answers = heard.filter((answer): answer is T => answer.status !== 'unavailable');
    if (answers.length >= majorityOf(members)) return combine(answers);
    return over ? noMajority(heard) : undefined;
  };
  vote(members, ask, decide, reply);
}
