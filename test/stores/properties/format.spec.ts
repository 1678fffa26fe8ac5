// Old and new instances share one Redis during a deployment. If a literal here has to change, the format needs a
// new name (`solo2`, `lock2`, `state2`), and the library must go on reading this one.
import { ask, type Rig, START, startRig } from './rig';
import { BUILT_INS } from '../../../libs/lock/src/nest/replay/built-in-classes';
import { fingerprintOf } from '../../../libs/lock/src/recipes/idempotent/fingerprint';
import { decodeResult, encodeResult } from '../../../libs/lock/src/recipes/idempotent/kept-result';

/** Values one after another, mostly MessagePack, in hex. Text in quotes stands for its bytes. */
const bytes = (...parts: string[]) =>
  parts
    .join('')
    .replace(/"(.*?)"/g, (_, text) => Buffer.from(text).toString('hex'))
    .replace(/ /g, '');

const [NO, YES, NONE] = ['c2', 'c3', 'a0'];
const IN_3_S = 'cf 0000018bcfe573b8';
const IN_5_S = 'cf 0000018bcfe57b88';
const IN_10_S = 'cf 0000018bcfe58f10';
const TOKEN_1 = 'cf 00060a24181e4000';
const TOKEN_2 = 'cf 00060a24181e4001';
const STAMP = 'ce 00011170';
const ANN = 'd921 "ann ann-host:1 lock:~locked:ann.1"';
const BOB = 'd921 "bob bob-host:1 lock:~locked:bob.1"';

// form; deadline, token and stamp as little-endian doubles; ttl, limit, fixed and who as text
const SOLO = {
  'ann.1': bytes(
    '"solo1"',
    '0000f158febc7842 0000796090281843 000000000017f140',
    '"10000 2 0 ann ann-host:1 lock:~locked:ann.1"',
  ),
};

const GENERAL = {
  // token, forced up to, holders, waiters, due, low, cursor, last, ends of the two lists, holders by limit
  lock1: bytes(
    TOKEN_2,
    '00 02 02',
    IN_3_S,
    '00',
    NONE,
    IN_10_S,
    '92 a5"ann.1" a5"bob.1"',
    '92 a5"bob.2" a5"ann.2"',
    '82 0201 0001',
  ),
  // deadline, token, limit, ttl, fixed, forced, stamp, who, previous, next
  'c:ann.1': bytes(IN_10_S, TOKEN_1, '02', 'cd 2710', NO, YES, STAMP, ANN, NONE, 'a5"bob.1"'),
  'c:bob.1': bytes(IN_3_S, TOKEN_2, '00', 'cd 0bb8', YES, NO, STAMP, BOB, 'a5"ann.1"', NONE),
  'c:bob.2': bytes('00 00 01', 'cd 1388', NO, NO, STAMP, BOB, NONE, 'a5"ann.2"'),
  'c:ann.2': bytes('00 00 01', 'cd 2710', NO, NO, STAMP, ANN, 'a5"bob.2"', NONE),
  // alive until, stamp, channel, waiters
  'p:ann': bytes(IN_10_S, STAMP, 'b2 "lock:~locked:ann.1"', '01'),
  'p:bob': bytes(IN_5_S, STAMP, 'b2 "lock:~locked:bob.1"', '01'),
};

const NO_NOTE = { label: '', meta: {} };
const TOKEN = START * 1000;
const claim = (id, limit, ttl, fixed = false) => ({
  key: 'job',
  id,
  limit,
  ttl,
  fixed,
  active: true,
  token: TOKEN,
});
const claims = {
  permit: claim('ann.1', 2, 10_000),
  reader: claim('bob.1', Infinity, 3000, true),
  first: claim('bob.2', 1, 5000),
  second: claim('ann.2', 1, 10_000),
};

let rig: Rig;
let ann, bob, redis;

beforeAll(async () => {
  rig = await startRig(['ann', 'bob']);
  [ann, bob] = rig.sessions;
  redis = rig.server.client;
});
beforeEach(() => rig.reset());
afterEach(() => void jest.restoreAllMocks());
afterAll(() => rig.stop());

const mapValues = (fields, change) =>
  Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, change(value)]));
const store = (fields) =>
  redis.hset(
    'lock:job',
    mapValues(fields, (hex) => Buffer.from(hex, 'hex')),
  );
const stored = async () => mapValues(await redis.hgetallBuffer('lock:job'), (value) => value.toString('hex'));
const stampAt70s = () => jest.spyOn(performance, 'now').mockReturnValue(70_000);
const state = async () => (await ask(ann, 'inspect', 'job')).value;

describe('a lock', () => {
  it('is written in the same bytes', async () => {
    stampAt70s();
    await ask(ann, 'acquire', claims.permit, true);
    expect(await stored()).toEqual(SOLO);
    await ask(bob, 'acquire', claims.reader, true);
    await ask(bob, 'acquire', claims.first, true);
    await ask(ann, 'acquire', claims.second, true);
    await ask(bob, 'evict', 'job', 'ann.1');
    // Format 2 ends each claim with whether it was put back, its end as a fixed lease, and its note.
    // A peer ends with when it was last heard from.
    const endings = { 'c:': bytes(NO, NO, NONE), 'p:': bytes(`cf ${START.toString(16).padStart(16, '0')}`) };
    const ending = (name) => endings[name.slice(0, 2)] ?? '';
    expect(await stored()).toEqual(
      Object.fromEntries(Object.entries(GENERAL).map(([name, hex]) => [name, hex + ending(name)])),
    );
    expect(await rig.names()).toEqual(['lock:job']);
  });

  it('has its note before the sender in the short form, and last in the general form', async () => {
    await ask(ann, 'acquire', { ...claims.permit, note: { label: 'pay' } }, true);
    expect(await redis.hget('lock:job', 'ann.1')).toContain(
      '10000 2 0 ["pay"]|ann ann-host:1 lock:~locked:ann.1',
    );
    await ask(bob, 'acquire', { ...claims.first, note: { label: 'ship' } }, true);
    expect(await redis.hget('lock:job', 'c:bob.2')).toMatch(/\["ship"\]$/);
    expect(await state()).toMatchObject({ holders: [{ label: 'pay' }], waiters: [{ label: 'ship' }] });
  });

  it('is read in the short form', async () => {
    stampAt70s();
    await store(SOLO);
    expect(await ask(ann, 'renew', claims.permit, 20_000)).toEqual({ status: 'ok' });
    expect(await ask(bob, 'acquire', claims.first, false)).toMatchObject({
      status: 'busy',
      retryAfter: 20_000,
    });
    const holder = { id: 'ann.1', owner: 'ann-host:1', token: TOKEN, since: START, expiresIn: 20_000 };
    expect(await state()).toEqual({
      holders: [{ ...holder, ...NO_NOTE, forced: false }],
      waiting: 0,
      waiters: [],
    });
    expect(await ask(bob, 'acquire', claims.reader, false)).toEqual({ status: 'granted', token: TOKEN + 1 });
  });

  it('is read in the general form, and its queue is served', async () => {
    await store(GENERAL);
    expect(await state()).toEqual({
      holders: [
        {
          id: 'ann.1',
          owner: 'ann-host:1',
          token: TOKEN,
          since: START,
          expiresIn: 10_000,
          ...NO_NOTE,
          forced: true,
        },
        {
          id: 'bob.1',
          owner: 'bob-host:1',
          token: TOKEN + 1,
          since: START,
          expiresIn: 3000,
          ...NO_NOTE,
          forced: false,
        },
      ],
      waiting: 2,
      waiters: [
        { id: 'bob.2', owner: 'bob-host:1', ...NO_NOTE },
        { id: 'ann.2', owner: 'ann-host:1', ...NO_NOTE },
      ],
    });
    expect(await ask(ann, 'renew', claims.permit, 10_000)).toEqual({ status: 'forced' });
    await ask(ann, 'release', claims.permit);
    await ask(ann, 'evict', 'job', 'bob.1');
    expect(await state()).toMatchObject({ holders: [{ id: 'bob.2', token: TOKEN + 2, expiresIn: 5000 }] });
    await ask(bob, 'release', claims.first);
    await rig.heardAll();
    expect(rig.hosts.map(({ news }) => news)).toEqual([
      ['granted job ann.2'],
      ['revoked bob.1', 'granted job bob.2'],
    ]);
    await ask(ann, 'release', claims.second);
    expect(await rig.names()).toEqual([]);
  });

  it('in a form that this version does not know counts as held, and is left alone', async () => {
    for (const fields of [{ lock2: bytes('01') }, { 'ann.9': bytes('"solo2" 01') }]) {
      await rig.reset();
      await store(fields);
      expect(await ask(bob, 'acquire', claims.first, true)).toMatchObject({ status: 'busy' });
      await Promise.all([ask(bob, 'release', claims.first), ask(bob, 'force', 'job'), rig.sweep()]);
      expect(await stored()).toEqual(fields);
    }
  });
});

describe('wake-ups', () => {
  const MESSAGE = '[["bob.1"],["bob.2","1700000000000002",70000,"lock:job"]]';

  it('are written in the same text', async () => {
    await store(GENERAL);
    await ask(ann, 'release', claims.permit);
    const spy = redis.duplicate();
    try {
      await spy.subscribe('lock:~locked:bob.1');
      const heard = new Promise((resolve) => spy.once('message', (_, text) => resolve(text)));
      await ask(ann, 'evict', 'job', 'bob.1');
      expect(await heard).toBe(MESSAGE);
    } finally {
      await spy.quit();
    }
  });

  it('are read', async () => {
    const granted = jest.spyOn(rig.hosts[1], 'granted');
    await redis.publish('lock:~locked:bob.1', MESSAGE);
    await rig.heardAll();
    expect(rig.hosts[1].news).toEqual(['revoked bob.1', 'granted job bob.2']);
    expect(granted.mock.calls[0].slice(0, 3)).toEqual(['job', 'bob.2', TOKEN + 2]);
  });
});

describe('a rate limit', () => {
  const name = 'lock:~locked:rate:60000:job';
  const call = async (id) => (await ask(ann, 'rate', { key: 'job', id, limit: 1, per: 60_000 })).value;

  it('is written as the same sorted set', async () => {
    await call('ann.1');
    expect(await rig.names()).toEqual([name]);
    expect(await redis.zrange(name, 0, -1, 'WITHSCORES')).toEqual(['ann.1', '1700000000000000']);
  });

  it('is read', async () => {
    await redis.zadd(name, '1699999990000000', 'bob.1');
    expect(await call('ann.1')).toEqual({
      allowed: false,
      remaining: 0,
      retryAfter: 50_000,
      resetAfter: 50_000,
    });
  });

  it('has an entry for each unit of a cost up to 16, and the rest in a ledger that is scored a window ahead', async () => {
    await ask(ann, 'rate', { key: 'job', id: 'ann.1', limit: 100, per: 60_000, cost: 20 });
    const stored = await redis.zrangeBuffer(name, 0, -1, 'WITHSCORES');
    expect(stored).toHaveLength(2 * 17);
    expect(await redis.zscore(name, 'ann.1+16')).toBe('1700000000000000');
    // '#', and [1700000000000000, 4] in MessagePack.
    expect([stored.at(-2).toString('hex'), String(stored.at(-1))]).toEqual([
      '2392cf00060a24181e400004',
      '1700000060000000',
    ]);
  });
});

describe('a run-once job', () => {
  const name = 'lock:~locked:once:job';
  const MARK = { id: 'ann.1', tick: '7', due: '1700000000900', keep: '1700000001100' };
  const turn = async (id, tick) =>
    (await ask(ann, 'turn', { key: 'job', id, per: 1000, slack: 100, tick })).value;

  it('is written as the same hash, with its time and period added', async () => {
    await turn('ann.1', 7);
    expect(await rig.names()).toEqual([name]);
    const written = { ...MARK, at: '1700000000000', per: '1000' };
    expect(await redis.hgetall(name)).toEqual({ ...written, unconfirmed: 'ann.1' });
    await ann.recipes.jobs.confirm('job', 'ann.1');
    expect(await redis.hgetall(name)).toEqual(written);
  });

  it('is read', async () => {
    await redis.hset(name, { ...MARK, unconfirmed: 'an earlier call' });
    const answers = [
      await turn('bob.1', 7),
      await turn('bob.1', 0),
      await turn('ann.1', 7),
      await turn('bob.1', 8),
    ];
    expect(answers).toEqual(['spent', 'spent', 'due', 'due']);
  });

  it('that does not say its period is due within one period of a shorter one', async () => {
    await redis.hset(name, { id: 'ann.1', tick: 0, due: 1700086395000, keep: 1700086400000 });
    expect(await turn('bob.1', 0)).toBe('spent');
    await rig.setClock(1700000000900);
    expect(await turn('bob.2', 0)).toBe('due');
  });

  it('that was delayed is next due a period after it was asked for', async () => {
    await ask(ann, 'turn', { key: 'job', id: 'ann.1', per: 1000, slack: 100, tick: 0, age: 600 });
    expect(await redis.hget(name, 'due')).toBe('1700000000300');
  });

  it('keeps its last run when an earlier report comes late', async () => {
    const { jobs } = ann.recipes;
    const report = (id, outcome, age) =>
      jobs.record({ key: 'job', id, outcome, age, nextIn: 0, keepFor: 1000 });
    await report('ann.2', 'succeeded', 10);
    await report('ann.2', 'running', 0);
    await report('ann.1', 'failed', 500);
    expect((await jobs.inspect('job')).value).toMatchObject({ id: 'ann.2', outcome: 'succeeded' });
  });

  it('has its last run beside it, and that is read', async () => {
    const report = {
      key: 'job',
      id: 'ann.2',
      outcome: 'failed',
      age: 40,
      nextIn: 1000,
      keepFor: 5000,
    } as const;
    await ann.recipes.jobs.record(report);
    const times = {
      started: '1699999999960',
      ended: '1700000000000',
      next: '1700000000960',
      until: '1700000005000',
    };
    expect(await redis.hgetall(name)).toEqual({ run: 'ann.2', owner: 'ann-host:1', outcome: '2', ...times });
    expect(await ann.recipes.jobs.inspect('job')).toMatchObject({
      value: { outcome: 'failed', startedAt: 1699999999960 },
    });
  });
});

describe('a remembered result', () => {
  const name = 'lock:~locked:result:pay';
  const DAY = 86_400_000;
  const VALUE = '/w9vIgV2YWx1ZW8iAmF0RAAAAAAAABxAIgNzdW1aEAUAAAAAAAAAewJ7AQ==';
  const RESPONSE =
    '/w9vIghyZXNwb25zZW8iBnN0YXR1c0mSAyIHaGVhZGVyc28iCGxvY2F0aW9uIgIvN3sBIgRib2R5XAoEcGFpZHsDewE=';
  const value = { at: new Date(7), sum: 5n };
  const response = { status: 201, headers: { location: '/7' }, body: Buffer.from('paid') };
  const result = { id: 'ann.1', fingerprint: 'eAT3d30E-rZJ9JIIv1O56N', body: VALUE };
  const read = async () => (await bob.results.read('pay', false, performance.now() + 60_000)).value;

  it('is written as its end, its run, its fingerprint and its body, and is never replaced', async () => {
    await ann.results.save('pay', result, DAY);
    const later = await bob.results.save('pay', { ...result, id: 'bob.1' }, DAY);
    expect(later.value.result).toEqual(result);
    expect(await redis.get(name)).toBe(`1700086400000 ann.1 ${result.fingerprint} ${VALUE}`);
    expect(await redis.pttl(name)).toBe(-1);
  });

  it('leaves only its run when it is forgotten, and nothing after 130 s', async () => {
    // The instances remember a forgotten run, so no other test may have its id.
    const forgotten = { ...result, id: 'ann.2' };
    await ann.results.save('pay', forgotten, DAY);
    await bob.results.forget('pay', performance.now() + 60_000);
    await rig.setClock(START + 129_999);
    await rig.sweep();
    await ann.results.save('pay', forgotten, DAY);
    expect([await redis.get(name), await read()]).toEqual(['0-1700000130000 ann.2 ', undefined]);
    await rig.setClock(START + 130_000);
    await rig.sweep();
    expect(await rig.names()).toEqual([]);
  });

  it('is read an hour later, and until `keep` ends', async () => {
    await redis.set(name, `1700086400000 ann.1 ${result.fingerprint} ${VALUE}`);
    for (const later of [3_600_000, DAY - 1]) {
      await rig.setClock(START + later);
      await rig.sweep();
      expect(await read()).toEqual(result);
    }
    await rig.setClock(START + DAY);
    expect(await read()).toBeUndefined();
    await rig.sweep();
    expect(await rig.names()).toEqual([]);
  });

  it('has a body and a fingerprint that keep their meaning', () => {
    const format = { keys: [], listed: new Map(), builtIns: BUILT_INS };
    const decode = (body: string) => decodeResult(body, format, 'pay');
    expect([decode(VALUE), decode(RESPONSE)]).toEqual([{ value }, { response }]);
    expect(decode(encodeResult({ value }, format, 'pay').body)).toEqual({ value });
    expect([fingerprintOf({ to: 'ann', sum: 5 }).json, fingerprintOf(undefined).json]).toEqual([
      result.fingerprint,
      '-',
    ]);
  });

  it('finds no room in a full Redis, even behind a save in the same batch', async () => {
    await redis.config('SET', 'maxmemory', 1);
    try {
      const room = ann.results.read('new', true, performance.now() + 60_000);
      const answers = await Promise.all([ann.results.save('pay', result, DAY), room]);
      expect(answers.map(({ status }) => status)).toEqual(['ok', 'unavailable']);
    } finally {
      await redis.config('SET', 'maxmemory', 0);
    }
  });
});

describe('the record of a server', () => {
  const leaseRecord = 'lock:~locked:server:0';
  const record = `lock:~locked:record:{${leaseRecord}}`;
  const time = expect.any(Number);

  it('is written with the same fields', async () => {
    const { run_id: run, master_replid: replid } = await rig.server.info();
    const [name, number] = [expect.stringMatching(/^\w+$/), expect.stringMatching(/^\d+$/)];
    const member = expect.stringMatching(/^30000 \d{13} 0 \w+-host:1 \d+( idle)?$/);
    expect(await redis.hgetall(record)).toEqual({
      ...{
        id: name,
        run,
        replid,
        canary: name,
        slots: '',
        since: number,
        inherited: '0',
        version: number,
      },
      ...{ quiet: '0', floorUntil: number, overlapUntil: number, awaited: '', unsure: '0', witnessed: '0' },
      ...{ prunedAt: number, droppedAt: '0', scanWanted: '0', scanAt: '0', cursor: '', recalled: '' },
      ...{ 'm:ann': member, 'm:bob': member, left: '' },
    });
  });

  it('keeps the longest lease where release 0.2.0 reads it', async () => {
    expect(await redis.hgetall(leaseRecord)).toEqual({ state1: expect.stringMatching(/} $/) });
    expect(JSON.parse(await redis.hget(leaseRecord, 'state1'))).toEqual({
      longest: 30_000,
      longestUntil: time,
    });
  });
});
