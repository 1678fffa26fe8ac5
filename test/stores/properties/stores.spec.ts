import { ask, Host, memoryStoreOn, type Rig, START, startRig } from './rig';
import assert from 'node:assert';
import fc from 'fast-check';
import { expectGrowing } from '../../contract/helpers';
import { readLock, type StoredLock } from './hash';
import {
  alwaysEarly,
  type Call,
  Caller,
  CLIENTS,
  KEYS,
  lockSteps,
  recipeSteps,
  releasesInMidWalk,
  roughSteps,
} from './operations';
import { runs } from './runs';

let rig: Rig;
let caller: Caller;
const MemoryStore = memoryStoreOn(() => caller.time);

beforeAll(async () => void (rig = await startRig(CLIENTS)));
afterAll(() => rig.stop());

const TIME_LIMIT = 60_000 * Number(process.env.PROPERTY_SCALE ?? 1);
const send = (sessions, calls: Call[]) =>
  Promise.all(calls.map(({ client, method, args }) => ask(sessions[client], method, ...args)));
const moveTo = (time: number) => rig.setClock((caller.time = time));
const same = (one, other, what: string) => assert.deepEqual({ [what]: one }, { [what]: other });

/** Each grant of a key has a larger token than the last, and keeps it. */
class Tokens {
  private readonly last: Record<string, number> = {};
  private readonly given = new Map<number | string, string>();

  see(key: string, id: string, token: number) {
    const known = this.given.get(`${key} ${token}`);
    if (known) return same(id.split('/')[0], known, `the owner of token ${token}`);
    assert(Number.isSafeInteger(token) && token > (this.last[key] ?? 0), `the token of ${id} has grown`);
    this.given.set(`${key} ${token}`, id.split('/')[0]);
    this.last[key] = token;
  }
}

/** Redis takes a process's silence off a lease that it hands over, and memory has no such silence. */
async function hearFrom(key: string, client: string) {
  const peer = await rig.server.client.hgetBuffer(`lock:${key}`, `p:${client}`);
  if (!peer) return;
  peer.writeBigUInt64BE(BigInt(caller.time), peer.length - 8);
  await rig.server.client.hset(`lock:${key}`, `p:${client}`, peer);
}

/** Gives both stores the same calls, and compares their answers and what they hold afterwards. */
class Pair {
  readonly hosts = CLIENTS.map((client) => new Host(client));
  readonly stored: Record<string, StoredLock> = {};
  /** Memory may grant a waiter in the moment that it withdraws, where Redis just drops it. */
  private readonly withdrawn = new Set<string>();
  private readonly memory;
  private readonly tokens = { redis: new Tokens(), memory: new Tokens() };

  constructor() {
    const store = new MemoryStore();
    this.memory = this.hosts.map((host) => store.connect(host));
  }

  async perform(calls: Call[]) {
    const [redis, memory] = await Promise.all([send(rig.sessions, calls), send(this.memory, calls)]);
    for (const [index, call] of calls.entries()) {
      if (call.method === 'release') this.withdrawn.add(call.id);
      const expected = this.comparable(memory[index], call);
      // A lease that ended with nobody else asking may still be there to release. Its holder judges by its own clock.
      if (call.method === 'release' && expected.status === 'gone' && this.ended(call)) continue;
      same(this.comparable(redis[index], call), expected, `${call.method} ${call.id ?? call.key}`);
    }
    const keys = new Set(
      calls
        .filter(({ method }) => !['rate', 'turn', 'uncount', 'giveBack', 'confirm'].includes(method))
        .map(({ key }) => key),
    );
    for (const key of keys) {
      const lock = (this.stored[key] = await readLock(rig.server.client, key));
      const { value } = await ask(this.memory[0], 'inspect', key);
      const holders = lock.holders.map(({ id, deadline }) => [id.split('/')[0], deadline - caller.time]);
      same(
        [holders, lock.queue.length],
        [value.holders.map(({ id, expiresIn }) => [id, expiresIn]), value.waiting],
        `the state of ${key}`,
      );
      caller.expect(...lock.holders.map(({ deadline }) => deadline));
      for (const [store, answers, held] of [
        ['redis', redis, lock.holders],
        ['memory', memory, value.holders],
      ] as const) {
        // Direct grants come in the order of the calls, and hand-overs somewhere among them.
        const direct = calls.map(({ key, id }, index) => ({ key, id, token: answers[index].token }));
        const grants = direct.filter((each) => each.key === key && each.token);
        const handed = held.filter(({ token }) => !grants.some((each) => each.token === token));
        for (const { id, token } of [...grants, ...handed].sort((one, other) => one.token - other.token))
          this.tokens[store].see(key, id, token);
      }
    }
  }

  /** Lets time pass while each process repeats a claim, as a living one does. Memory has no dead waiters. */
  async pass(to: number) {
    for (;;) {
      const peers = KEYS.flatMap((key) =>
        Object.entries(this.stored[key]?.alive ?? {}).map(([client, alive]) => ({ key, client, alive })),
      );
      const [next] = peers.sort((one, other) => one.alive - other.alive);
      const done = !next || next.alive > to + 100;
      await moveTo(Math.max(done ? to : next.alive - 100, caller.time + 1));
      await Promise.all(peers.map(({ key, client }) => hearFrom(key, client)));
      if (done) return;
      const { id } = this.stored[next.key].queue.find(({ client }) => client === next.client);
      await this.perform([caller.resend(id, true)]);
    }
  }

  async compareNews() {
    await rig.heardAll();
    const news = ({ news }: Host) =>
      [...new Set(news)]
        .filter((line) => !(line.startsWith('granted') && this.withdrawn.has(line.split(' ')[2])))
        .sort();
    same(rig.hosts.map(news), this.hosts.map(news), 'the wake-ups');
  }

  private ended({ key, id }: Call) {
    const { holders = [], queue = [] } = this.stored[key] ?? {};
    return (
      holders.length === 1 && queue.length === 0 && holders[0].id === id && holders[0].deadline <= caller.time
    );
  }

  /** Tokens are each store's own, and the time to the next retry is a hint. */
  private comparable({ status, justJoined, value, cause, retryIn }: any, { method }: Call) {
    if (cause) throw cause;
    assert(retryIn === undefined || (retryIn >= 1 && retryIn <= 12_000), `retryIn is ${retryIn}`);
    if (method !== 'inspect') return { status, justJoined, value };
    return {
      waiting: value.waiting,
      holders: value.holders.map(({ id, owner, expiresIn }) => [id, owner, expiresIn]),
    };
  }
}

async function compare(steps: any[]) {
  caller = new Caller(START);
  await rig.reset();
  const pair = new Pair();
  for (const step of steps) {
    if (step.kind === 'pass' || step.kind === 'edge') await pair.pass(caller.destination(step));
    else {
      await pair.pass(caller.time + 1);
      await (step.kind === 'sweep' ? rig.sweep() : pair.perform(caller.calls(step)));
    }
  }
  await pair.compareNews();
  await expectAllToExpire();
}

async function expectAllToExpire() {
  await moveTo(caller.time + 60_000);
  await rig.sweep();
  for (const key of KEYS) await settled(key);
  same(await rig.names(), [], 'the keys that a sweep leaves');
}

/** Between two walks of a crowd the script rests a millisecond for every 20 holders. */
const rest = () => Math.floor(caller.claims.size / 20);

/** Waits out the follow-up calls that a session makes for a crowd: each round trip lets at least one through. */
async function settled(key: string) {
  for (let before; ;) {
    await Promise.all(rig.sessions.map((session) => ask(session, 'inspect', 'a bystander')));
    const state = JSON.stringify(await rig.server.client.hgetBuffer(`lock:${key}`, 'lock1'));
    if (state === before) return readLock(rig.server.client, key, rest());
    before = state;
  }
}

it(
  'memory and Redis agree on locks, through resends, batches and the passing of time',
  () => fc.assert(fc.asyncProperty(lockSteps, compare), runs(80)),
  TIME_LIMIT,
);

it(
  'memory and Redis agree on rate limits and run-once jobs',
  () => fc.assert(fc.asyncProperty(recipeSteps, compare), { ...runs(50), examples: [[alwaysEarly]] }),
  TIME_LIMIT,
);

it(
  'among crowds and dead waiters, Redis keeps to the limits and the order, and leaves nobody waiting in vain',
  () =>
    fc.assert(fc.asyncProperty(roughSteps, checkRules), {
      ...runs(25),
      examples: releasesInMidWalk.map((steps): [any[]] => [steps]),
    }),
  TIME_LIMIT,
);

it("a lease that is handed over ends one `ttl` after its instance's last request, and no sooner", async () => {
  const [ann, bob] = rig.sessions;
  const claim = (id, ttl) => ({ key: 'one', id, limit: 1, ttl, fixed: false, active: true });
  await rig.reset();
  await ask(ann, 'acquire', claim('holder', 10_000), false);
  await ask(bob, 'acquire', claim('long', 8000), true);
  await rig.setClock(START + 1000);
  await ask(bob, 'acquire', claim('short', 2000), true);
  await rig.setClock(START + 1500);
  await ask(ann, 'release', claim('holder', 10_000));
  expect((await ask(ann, 'inspect', 'one')).value.holders).toMatchObject([{ id: 'long', expiresIn: 7500 }]);
});

it("tokens grow while Redis's clock steps back, also across a deletion within one batch", async () => {
  const [session] = rig.sessions;
  const reader = (id) => ({ key: 'one', id, limit: Infinity, ttl: 1000, fixed: false, active: true });
  await rig.reset();
  const answers = [await ask(session, 'acquire', reader('a'), false)];
  await rig.setClock(START - 500);
  answers.push(await ask(session, 'acquire', reader('b'), false));
  const [, , last] = await Promise.all([
    ask(session, 'release', reader('a')),
    ask(session, 'release', reader('b')),
    ask(session, 'acquire', reader('c'), false),
  ]);
  expectGrowing([...answers, last].map(({ token }) => token));
});

async function checkRules(steps: any[]) {
  caller = new Caller(START);
  await rig.reset();
  const tokens = new Tokens();
  const stored: Record<string, StoredLock> = {};
  for (const step of steps) {
    const waits = step.kind === 'pass' || step.kind === 'edge';
    await moveTo(Math.max(waits ? caller.destination(step) : 0, caller.time + 1));
    if (waits) continue;
    const calls = step.kind === 'sweep' ? [] : caller.calls(step);
    await (step.kind === 'sweep' ? rig.sweep() : send(rig.sessions, calls));

    for (const key of step.kind === 'sweep' ? KEYS : new Set(calls.map((call) => call.key))) {
      const before = stored[key] ?? { holders: [], queue: [], alive: {} };
      const { holders, queue, alive } = (stored[key] = await settled(key));
      const room = (claims) => Math.min(...claims.map(({ limit }) => limit || Infinity));
      caller.expect(...new Set(holders.map(({ deadline }) => deadline)), ...Object.values(alive));
      for (const { id, token } of holders) tokens.see(key, id, token);
      assert(holders.length <= room(holders), 'no limit is exceeded');
      assert(
        holders.every(({ deadline }) => deadline + rest() > caller.time),
        'leases that have ended are gone',
      );
      if (queue.length > 0) {
        assert(alive[queue[0].client] > caller.time, 'the first waiter is alive');
        assert(holders.length >= room([...holders, queue[0]]), 'the first waiter cannot be admitted');
      }

      const named = new Set(calls.map(({ id }) => id));
      const living = [
        ...before.holders.filter(({ deadline }) => deadline > caller.time),
        ...before.queue.filter(({ client }) => before.alive[client] > caller.time),
      ].flatMap(({ id }) => (named.has(id) ? [] : [id]));
      const kept = new Set(living);
      const order = [...holders, ...queue].map(({ id }) => id).filter((id) => kept.has(id));
      same(order, living, 'the living claims, in order');
    }
  }
  await expectAllToExpire();
}
