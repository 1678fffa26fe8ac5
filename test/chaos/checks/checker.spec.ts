import { check } from './checker';
import { GuardedStore } from '../guarded-store';
import { emptyHistory } from '../history';
import { stalls } from './progress';
import { KEYS, lockKey, STATE_KEYS } from '../workload';

/** A hold from `entered` to `left`, asked for just before, with its time of entry as its token. */
function hold(worker: string, entered: number, left: number, more: any = {}) {
  const { kind = 'mutex', keys = KEYS[kind], token = entered } = more;
  const tokens = Object.fromEntries(keys.map((key) => [key, token]));
  return { worker, kind, keys, tokens, limit: 1, asked: entered - 1, entered, left, outcome: 'ok', ...more };
}

const verdict = (parts) => check({ ...emptyHistory(), ...parts });
const broken = (parts) => verdict(parts).violations.map(({ invariant }) => invariant);
const clean = (excused = {}) => ({ violations: [], excused });

describe('who may hold a lock', () => {
  it.each([
    ['mutex', 'one holder'],
    ['leader', 'one leader'],
    ['adopted', 'one adopter'],
    ['run once', 'runs do not overlap'],
  ])('%s: holders may follow each other, but not overlap', (kind, invariant) => {
    const first = hold('a', 0, 1500, { kind });
    expect(broken({ holds: [first, hold('b', 1501, 1600, { kind })] })).toEqual([]);
    expect(broken({ holds: [first, hold('b', 1499, 1600, { kind })] })).toEqual([invariant]);
  });

  it('short holds conflict on their own key only', () => {
    const short = (worker, key) =>
      hold(worker, 0, 10, { kind: 'short holds', keys: [key], token: worker.length });
    expect(broken({ holds: [short('a', 'order:0'), short('bb', 'order:1')] })).toEqual([]);
    expect(broken({ holds: [short('a', 'order:0'), short('bb', 'order:0')] })).toEqual(['one holder']);
  });

  it('a holder may be overlapped once its signal has fired, and not before', () => {
    const told = (at) => [hold('a', 0, 100, { told: at, outcome: 'lost' }), hold('b', 50, 60)];
    expect(broken({ holds: told(49) })).toEqual([]);
    expect(broken({ holds: told(51) })).toEqual(['one holder']);
  });

  it('calls on several keys conflict on any key that they share', () => {
    const pair = (one, other) =>
      [one, other].map((keys, index) => hold(`w${index}`, index * 10, 100, { kind: 'several keys', keys }));
    expect(broken({ holds: pair(['x', 'y'], ['z']) })).toEqual([]);
    expect(broken({ holds: pair(['x', 'y'], ['z', 'y']) })).toEqual(['one holder of each key']);
  });

  it('readers share with each other, and never with a writer', () => {
    const kind = 'readers and writers';
    const at = (entered, reader) => hold(`w${entered}`, entered, 100, { kind, reader });
    expect(broken({ holds: [at(0, true), at(10, true), at(20, true)] })).toEqual([]);
    expect(broken({ holds: [at(0, true), at(10, false)] })).toEqual(['a writer is alone']);
    expect(broken({ holds: [at(0, false), at(10, true)] })).toEqual(['a writer is alone']);
  });

  it('permits admit their limit and no more', () => {
    const holds = [0, 10, 20].map((entered) =>
      hold(`w${entered}`, entered, 100, { kind: 'permits', limit: 2 }),
    );
    expect(broken({ holds: holds.slice(0, 2) })).toEqual([]);
    expect(broken({ holds })).toEqual(['no more holders than permits']);
  });
});

describe('what is excused', () => {
  const late = hold('a', 0, 6000, { told: 5000, outcome: 'lost' });
  const holds = [late, hold('b', 3000, 3010), hold('c', 3020, 3030)];
  const twice = ['one holder', 'one holder'];

  it('a frozen holder is overlapped, which is counted once', () => {
    const frozen = [{ worker: 'a', from: 100, to: 5000 }];
    expect(verdict({ holds, frozen })).toEqual(clean({ 'frozen process': 1 }));
  });

  it('a freeze excuses nothing after it, in another process, or inside the first lease', () => {
    expect(broken({ holds, frozen: [{ worker: 'a', from: 100, to: 2900 }] })).toEqual(twice);
    expect(broken({ holds, frozen: [{ worker: 'd', from: 100, to: 5000 }] })).toEqual(twice);
    const frozen = [{ worker: 'a', from: 100, to: 5000 }];
    expect(broken({ holds: [late, hold('b', 1000, 1010)], frozen })).toEqual(['one holder']);
  });

  it('a frozen holder does not excuse two others', () => {
    const frozen = [{ worker: 'a', from: 100, to: 5000 }];
    expect(broken({ holds: [late, hold('b', 3000, 3100), hold('c', 3020, 3030)], frozen })).toEqual([
      'one holder',
    ]);
  });

  it('a process that froze between its grant and its entry comes late, with an old token', () => {
    const sleeper = hold('a', 3005, 3020, { asked: 0, token: 1, told: 3005, outcome: 'lost' });
    const frozen = [{ worker: 'a', from: 1, to: 3010 }];
    expect(verdict({ holds: [hold('b', 3000, 3010), sleeper], frozen })).toEqual(
      clean({ 'frozen process': 1 }),
    );
  });

  it('a key deleted by hand excuses its holder for one lease', () => {
    const deletion = (key, at) => ({ holds, deleted: [{ key, from: at, to: at + 1 }] });
    expect(verdict(deletion('mutex', 2500))).toEqual(clean({ 'key deleted by hand': 1 }));
    expect(broken(deletion('mutex', 500))).toEqual(twice);
    expect(broken(deletion('mutex', 3500))).toEqual(twice);
    expect(broken(deletion('other', 2500))).toEqual(twice);
  });

  it('a freeze that is shorter than the notice which a holder gets excuses nothing', () => {
    expect(broken({ holds, frozen: [{ worker: 'a', from: 2850, to: 5000 }] })).toEqual(twice);
  });

  it('a loss of data excuses no second holder', () => {
    const losses = [{ keys: [lockKey('mutex')], from: 2500, to: 2550 }];
    expect(broken({ holds, losses })).toEqual(twice);
  });
});

describe('loss is loud', () => {
  it('work whose signal fired must not succeed', () => {
    expect(broken({ holds: [hold('a', 0, 100, { told: 50 })] })).toEqual(['loss is loud']);
  });

  it('frozen work that was overlapped must not succeed', () => {
    const frozen = [{ worker: 'a', from: 100, to: 5000 }];
    expect(broken({ holds: [hold('a', 0, 5000), hold('b', 3000, 3010)], frozen })).toEqual(['loss is loud']);
  });
});

describe('tokens grow', () => {
  it.each([5, 4, undefined, 2 ** 53])('%s may not follow 5', (token) => {
    const second = hold('b', 20, 30, { tokens: { mutex: token } });
    expect(broken({ holds: [hold('a', 0, 10, { token: 5 }), second] })).toEqual(['tokens grow']);
  });

  it('a waiter that was already queued gets a larger token too, also after a deletion', () => {
    const first = hold('a', 5, 10, { token: 5 });
    expect(broken({ holds: [first, hold('b', 20, 30, { asked: 0, token: 4 })] })).toEqual(['tokens grow']);
    const deleted = [{ key: 'mutex', from: 12, to: 25 }];
    expect(broken({ holds: [first, hold('b', 20, 30, { token: 4 })], deleted })).toEqual(['tokens grow']);
  });

  it('readers that asked together may enter in any order', () => {
    const reader = (entered, asked, token) =>
      hold(`w${entered}`, entered, 100, { kind: 'readers and writers', reader: true, asked, token });
    expect(broken({ holds: [reader(10, 0, 2), reader(11, 0, 1)] })).toEqual([]);
    expect(broken({ holds: [reader(10, 0, 2), reader(30, 20, 1)] })).toEqual(['tokens grow']);
  });
});

describe('no lost update', () => {
  /** A reads, B reads, A writes and B writes. */
  function race(tokenOfA, tokenOfB) {
    const writes = [];
    const store = new GuardedStore(writes);
    const [a, b] = [store.read('k', tokenOfA), store.read('k', tokenOfB)];
    store.write('a', 'k', tokenOfA, a + 1);
    store.write('b', 'k', tokenOfB, b + 1);
    return { writes };
  }

  it('a store that is guarded by tokens refuses the older holder', () => {
    expect(race(1, 2).writes.map(({ accepted }) => accepted)).toEqual([false, true]);
    expect(broken(race(1, 2))).toEqual([]);
  });

  it('an update is lost without tokens, or with equal ones', () => {
    expect(broken(race(undefined, undefined))).toEqual(['no lost update']);
    expect(broken(race(1, 1))).toEqual(['no lost update']);
  });
});

describe('rate limit, 5 in 2 s', () => {
  const calls = (...times) => times.map((asked) => ({ worker: 'a', asked, answered: asked + 1 }));
  const five = calls(0, 100, 200, 300, 400);
  const loss = (from, key = STATE_KEYS.rate) => [{ keys: [key], from, to: from + 10 }];

  it('a sixth call has to wait for the window', () => {
    expect(broken({ allowed: [...five, ...calls(2000)] })).toEqual([]);
    expect(broken({ allowed: [...five, ...calls(1990)] })).toEqual(['within the rate limit']);
  });

  it('a slow call may have been counted after the window, and hides no other', () => {
    const slow = { worker: 'b', asked: 150, answered: 2500 };
    expect(broken({ allowed: [...five, slow] })).toEqual([]);
    expect(broken({ allowed: [...five, slow, ...calls(500)] })).toEqual(['within the rate limit']);
  });

  it('is excused only across a loss of its own count', () => {
    const allowed = [...five, ...calls(1000)];
    expect(verdict({ allowed, losses: loss(500) })).toEqual(
      clean({ "rate-limit count lost with Redis's data": 1 }),
    );
    for (const losses of [loss(-100), loss(1100), loss(500, STATE_KEYS.job)]) {
      expect(broken({ allowed, losses })).toEqual(['within the rate limit']);
    }
  });
});

describe('run once, each second', () => {
  const runs = (...times) => times.map((at) => hold('a', at, at + 10, { kind: 'run once' }));
  const losses = [{ keys: [STATE_KEYS.job], from: 200, to: 210 }];

  it('a run may be a tenth early, and no more', () => {
    expect(broken({ holds: runs(0, 900) })).toEqual([]);
    expect(broken({ holds: runs(0, 880) })).toEqual(['one run a period']);
  });

  it('is excused only across a loss of its mark', () => {
    expect(verdict({ holds: runs(0, 500), losses })).toEqual(
      clean({ "run-once mark lost with Redis's data": 1 }),
    );
    expect(broken({ holds: runs(300, 800), losses })).toEqual(['one run a period']);
  });
});

describe('an idempotent call', () => {
  const run = (at, more = {}) => hold('a', at, at + 10, { kind: 'idempotent', ...more });
  const lost = (from) => [{ keys: [STATE_KEYS.results], from, to: from + 10 }];

  it('runs once for each key', () => {
    expect(broken({ holds: [run(0), run(500, { keys: ['another'] })] })).toEqual([]);
    expect(broken({ holds: [run(0), run(500)] })).toEqual(['idempotent work runs once']);
  });

  it.each([
    ['killed', 'its runner was killed'],
    ['lost', 'its runner was frozen or cut off past its lease'],
  ])('runs once more after a run that was %s', (outcome, reason) => {
    const holds = [run(0, { outcome }), run(500)];
    expect(verdict({ holds })).toEqual(clean({ [`second run because ${reason}`]: 1 }));
    expect(broken({ holds: [...holds, run(900)] })).toEqual(['idempotent work runs once']);
  });

  it('runs again only across a loss of its result', () => {
    const holds = [run(100), run(500)];
    expect(verdict({ holds, losses: lost(200) })).toEqual(
      clean({ 'second run because Redis lost the result': 1 }),
    );
    expect(broken({ holds, losses: lost(0) })).toEqual(['idempotent work runs once']);
  });
});

describe('progress', () => {
  const calms = [{ at: 1000, workers: ['a', 'b'], kinds: ['mutex', 'leader'] }];
  const others = [hold('a', 1100, 1110), hold('a', 1100, 1110, { kind: 'leader' })];

  it('every worker gets the lock again soon after a fault, and some worker leads', () => {
    expect(broken({ calms, holds: [...others, hold('b', 2000, 2010)] })).toEqual([]);
    expect(broken({ calms, holds: [...others, hold('b', 500, 510)] })).toEqual(['progress resumes']);
    expect(broken({ calms, holds: [...others, hold('b', 17_000, 17_010)] })).toEqual(['progress resumes']);
    expect(broken({ calms, holds: [others[0], hold('b', 2000, 2010)] })).toEqual(['progress resumes']);
  });

  it('a wait ends soon after its limit, not counting a freeze', () => {
    const refusal = (answered) => [{ worker: 'a', kind: 'mutex', wait: 1000, asked: 0, answered }];
    expect(broken({ refusals: refusal(2500) })).toEqual([]);
    expect(broken({ refusals: refusal(4000) })).toEqual(['every wait ends']);
    expect(broken({ refusals: refusal(4000), frozen: [{ worker: 'a', from: 0, to: 3000 }] })).toEqual([]);
  });

  it('a stall lasts from the signal or the end of one hold to the next entry', () => {
    const holds = [hold('a', 0, 900, { told: 100 }), hold('b', 500, 510), hold('a', 1000, 1010)];
    expect(stalls({ holds }).map(({ from, to }) => [from, to])).toEqual([
      [100, 500],
      [510, 1000],
    ]);
  });

  it('a crash is a violation', () => {
    expect(broken({ errors: [{ worker: 'a', message: 'ended with 1', at: 0 }] })).toEqual([
      'nothing crashes',
    ]);
  });
});
