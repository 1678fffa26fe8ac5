import { now } from '../../core/time/clock.js';
import type {
  JobState,
  JobStore,
  RunReport,
  TurnRequest,
  TurnState,
} from '../../core/contract/recipe-store.js';
import { answer } from '../../core/contract/store.js';
import { ExpiringMap } from './expiring-map.js';

/** The last turn that was taken. */
interface Mark {
  readonly id: string;
  readonly tick: number;
  readonly at: number;
  readonly per: number;
  readonly due: number;
  /** The mark counts against the calls that came before this. */
  readonly keep: number;
  /** When it is forgotten: a period after `keep`, since such a call may reach the store late. */
  readonly end: number;
  confirmed: boolean;
}

/** The turns and runs of jobs in this process's memory, kept as the script for Redis keeps them. */
export class MemoryJobs {
  private readonly marks = new ExpiringMap<Mark>();
  private readonly runs = new ExpiringMap<{ readonly state: JobState; readonly end: number }>();

  connect(owner: string): JobStore {
    return {
      turn: async (request, takes) => answer(this.turn(request, takes)),
      confirm: async (key, id) => answer(this.confirm(key, id)),
      giveBack: async (key, id) => answer(this.giveBack(key, id)),
      record: async (report) => answer(this.record(report, owner)),
      inspect: async (key) => answer(structuredClone(this.runs.get(key)?.state)),
      keys: (prefix) => this.runs.keys().filter((key) => key.startsWith(prefix)),
    };
  }

  private turn({ key, id, per, slack, tick, age }: TurnRequest, takes: boolean): TurnState {
    const time = now();
    const last = this.marks.get(key);
    // A mark that is gone may have counted until one period ago. A call that is older than that is treated as if it
    // came then, or it could take a turn that was already spent.
    const at = time - (last ? age : Math.min(age, per));
    const mark = last && last.keep > at ? last : undefined;
    let due = at + per - slack;
    if (mark?.id === id) return 'due';
    const taken = mark?.confirmed ? 'spent' : 'unconfirmed';
    if (mark && tick > 0 && tick <= mark.tick) return tick === mark.tick ? taken : 'passed';
    if (mark && tick === 0) {
      const wasDue = per < mark.per ? Math.min(mark.due, mark.at + per - slack) : mark.due;
      if (at < wasDue) return taken;
      due = Math.max(due, wasDue + per);
    }
    const keep = tick > 0 ? time + per + slack : Math.max(due + slack, time + per);
    if (takes) this.marks.set(key, { id, tick, at, per, due, keep, end: keep + per, confirmed: false });
    return 'due';
  }

  private confirm(key: string, id: string): void {
    const mark = this.marks.get(key);
    if (mark?.id === id) mark.confirmed = true;
  }

  private giveBack(key: string, id: string): void {
    const mark = this.marks.get(key);
    if (mark?.id === id)
      this.marks.set(key, {
        ...mark,
        id: '',
        tick: Math.max(mark.tick - 1, 0),
        due: -Infinity,
        end: mark.keep,
        confirmed: true,
      });
  }

  private record({ key, id, outcome, age, nextIn, keepFor }: RunReport, owner: string): void {
    const { state: last, end = 0 } = this.runs.get(key) ?? {};
    const startedAt = last?.id === id ? last.startedAt : Date.now() - age;
    const endedAt = outcome === 'running' ? undefined : Date.now();
    if (last && last.id !== id && endedAt && last.startedAt > startedAt) return;
    const nextAt = nextIn > 0 ? startedAt + nextIn : last?.nextAt;
    const state = { key, id, owner, outcome, startedAt, endedAt, nextAt };
    this.runs.set(key, { state, end: Math.max(end, now() + keepFor) });
  }
}
