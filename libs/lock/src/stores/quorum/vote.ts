import { alarmAfterReading, now } from '../../core/time/clock.js';
import {
  type Answer,
  answer,
  type Failure,
  failure,
  type Reply,
  type Store,
} from '../../core/contract/store.js';
import { DEFAULT_WAIT, GRACE } from '../../core/time/time-limits.js';

/** How long stragglers get once a majority has answered without agreeing. */
export const STRAGGLER_WAIT = 50;

interface Status {
  readonly status: string;
}

/** Gives the verdict as soon as there is one. If there is none when the asking is `over`, the vote has failed. */
type Decide<T, Verdict> = (heard: (T | Failure)[], over: boolean) => Verdict | undefined;

export function majorityOf(members: readonly unknown[]): number {
  return Math.floor(members.length / 2) + 1;
}

/** Whether so many members have said no that the rest are no majority. */
export function isVeto(members: readonly unknown[], noes: readonly unknown[]): boolean {
  return members.length - noes.length < majorityOf(members);
}

export function having<T extends Status, S extends T['status']>(
  answers: T[],
  status: S,
): (T & { status: S })[] {
  return answers.filter((answer): answer is T & { status: S } => answer.status === status);
}

export function noMajority(heard: Status[]): Failure {
  const failures = having(heard, 'unavailable') as Failure[];
  const { retryAfter, startingUp } = failures.find((each) => each.retryAfter ?? each.startingUp) ?? {};
  const cause = new Error('no majority of the servers agreed', { cause: failures[0]?.cause });
  // A vote that is cut short may still be applied by those that have not answered.
  return { ...failure(cause, true), retryAfter, startingUp };
}

/**
 * Asks every member, and waits for no more of them than `decide` needs. The asking is over when all have answered,
 * `patience` after a majority has, or at `end`.
 */
export function vote<T extends Status, Verdict>(
  members: readonly Store[],
  ask: (member: Store) => Reply<T>,
  decide: Decide<T, Verdict>,
  end: number,
  patience = STRAGGLER_WAIT,
): Reply<Verdict> {
  return new Promise((resolve) => {
    const heard: (T | Failure)[] = [];
    let decided = false;
    const count = (over: boolean): void => {
      if (decided) return;
      const verdict = decide(heard, over) ?? (over && noMajority(heard));
      if (!verdict) return;
      decided = true;
      closing.clear();
      resolve(verdict);
    };
    const closing = alarmAfterReading(() => count(true)).at(end);
    const hear = (answer: T | Failure): void => {
      count(heard.push(answer) === members.length);
      const answers = heard.length - having(heard, 'unavailable').length;
      if (!decided && answers >= majorityOf(members)) closing.by(now() + patience);
    };
    for (const member of members) void ask(member).then(hear);
  });
}

/** Ends a lease on every member, and gives whether a majority had it. What a minority has is only left over. */
export function foundByMajority(
  members: readonly Store[],
  end: (member: Store) => Reply<Answer<boolean>>,
): Reply<Answer<boolean>> {
  const needed = majorityOf(members);
  const decide: Decide<Answer<boolean>, Answer<boolean>> = (heard, over) => {
    const answers = having(heard, 'ok');
    const missing = answers.filter(({ value }) => !value);
    if (answers.length - missing.length >= needed) return answer(true);
    if (isVeto(members, missing)) return answer(false);
    // Too few have it for certain, but the silent members may have had it too.
    return over && answers.length >= needed ? answer(true) : undefined;
  };
  // Here a straggler decides the answer, so it gets as long as the caller can spare.
  return vote(members, end, decide, now() + DEFAULT_WAIT, GRACE / 2);
}
