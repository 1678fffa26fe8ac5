import calculateSlot from 'cluster-key-slot';
import { Alarm, now } from '../../../core/clock.js';
import { type Failure, failure } from '../../../core/store.js';
import { CATCH_UP, DEFAULT_WAIT, RETRY_LATER, UNREADY_WAIT } from '../../../core/time-limits.js';
import { type Check, encodeBatch, split } from './batch.js';
import type { BatchServer, Verdict } from './batch-server.js';
import { inOneWrite, isReplyError } from '../connection/ioredis.js';
import { tidy } from '../features/lock-operations.js';
import { type Context, type Outcome, type Pending, REFUSALS_MAX } from './operation.js';
import { BatchState, Code, type Script } from '../scripts/script.js';
import { otherHashing, type Seal } from '../recovery/seals.js';

/** Keeps one script call short, and lets Redis work on one batch while Node builds the next. */
const BATCH_MAX = 64;
/** Operations beyond this wait here, where a renewal can overtake them. */
const IN_FLIGHT_MAX = 1024;

const NOT_WANTED = failure(new Error('the call has ended'), false);

/** Gathers the operations of one turn of the event loop into script calls to one server. */
export class Batcher {
  /** Renewals, releases and the like go before operations that ask for something new. */
  private upkeep: Pending[] = [];
  private requests: Pending[] = [];
  private readonly loaded = new Set<Script>();
  // Lets Node read first, since what ends the obstacle may be waiting in a socket.
  private readonly unready = new Alarm(() => setImmediate(() => this.failWaiting()));
  private inFlight = 0;
  private scheduled = false;
  private closed = false;

  constructor(
    private readonly context: Context,
    private readonly server: BatchServer,
  ) {}

  add(pending: Pending): void {
    this.queueOf(pending).push(pending);
    this.schedule();
  }

  flush(): void {
    if (this.closed) return this.failWaiting();
    if (this.waiting() === 0) return this.unready.clear();
    const accepts = this.server.accepts();
    while (accepts !== 'none' && this.inFlight < IN_FLIGHT_MAX) {
      const taken = this.upkeep.splice(0, BATCH_MAX);
      if (accepts === 'all') taken.push(...this.requests.splice(0, BATCH_MAX - taken.length));
      if (taken.length === 0) break;
      this.dispatch(taken.filter((pending) => this.isWanted(pending)));
    }
    if (this.waiting() > 0) this.unready.by(now() + UNREADY_WAIT);
    else this.unready.clear();
  }

  close(): void {
    this.closed = true;
    this.unready.clear();
    this.flush();
  }

  private waiting(): number {
    return this.upkeep.length + this.requests.length;
  }

  private queueOf({ operation }: Pending): Pending[] {
    return operation.expiresAt === undefined ? this.upkeep : this.requests;
  }

  /** An idle connection is used at once. A busy one waits for the loop, as each HTTP request has its own callback. */
  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    const flush = (): void => {
      this.scheduled = false;
      this.flush();
    };
    if (this.inFlight === 0) process.nextTick(flush);
    else setImmediate(flush);
  }

  private failWaiting(): void {
    const obstacle = this.server.obstacle();
    if (!obstacle) return this.flush();
    fail([...this.upkeep.splice(0), ...this.requests.splice(0)], failure(obstacle, false));
  }

  private isWanted({ operation, resolve }: Pending): boolean {
    const { claim, expiresAt = Infinity } = operation;
    const ended = claim ? !claim.active : expiresAt < Infinity && expiresAt < now();
    const refusal = ended ? NOT_WANTED : this.server.refusal(operation);
    if (refusal) resolve(refusal);
    return !refusal;
  }

  private dispatch(all: Pending[]): void {
    if (all.length === 0) return;
    const { server } = this;
    this.inFlight += all.length;
    if (isPlain(all)) return this.sendPlain(all[0]);

    const sentAt = now();
    let verdict: Promise<Verdict> | undefined;
    inOneWrite(server.connection.client!, () => {
      for (const batch of split(all, server.sharded)) {
        if (isPlain(batch)) this.sendPlain(batch[0]);
        else this.send(batch, sentAt, () => verdict);
      }
      verdict = server.confirm(sentAt);
    });
  }

  private send(batch: Pending[], sentAt: number, verdictOf: () => Promise<Verdict> | undefined): void {
    const { server } = this;
    const operations = batch.map(({ operation }) => operation);
    const named = server.namedScript(operations[0].script);
    const script = named ?? operations[0].script;
    const cached = named !== undefined || this.loaded.has(script);
    if (!cached) this.loaded.add(script);

    const latest = Math.max(...operations.map(({ expiresAt }) => expiresAt ?? -Infinity));
    const expiresAt = latest === -Infinity ? sentAt + DEFAULT_WAIT : Math.max(latest, sentAt + CATCH_UP);
    const seal = server.sealOf(operations[0]);
    const header = server.header(sentAt, expiresAt, seal);
    const args = encodeBatch(cached ? script.sha : script.text, header, operations);
    if (!server.expires) {
      for (const { key, keepFor } of operations) if (keepFor) this.context.sweepLater(key, keepFor);
    }
    if (batch[0].asking) server.connection.call('asking').catch(() => undefined);
    server.connection.call(cached ? 'evalsha' : 'eval', args).then(
      (reply) => {
        // A lone operation's reply comes bare, with no time.
        const whole = Array.isArray(reply) ? reply : [Infinity, BatchState.Ran, reply];
        if (seal && whole[1] === BatchState.Changed) return void this.sealAndRequeue(batch, seal);
        const verdict = verdictOf();
        if (verdict) void verdict.then((given) => this.answered(batch, whole, sentAt, given));
        else this.answered(batch, whole, sentAt, true);
      },
      (error: Error) => {
        if (!isReplyError(error)) this.withdrawStrays(batch, expiresAt);
        // An ASK says that the key is not there, which counts only if the server has lost no data.
        const verdict = error.message.startsWith('ASK ') && verdictOf();
        if (!verdict) return this.refused(batch, script, error, header.check);
        void verdict.then((given) =>
          given === true
            ? this.refused(batch, script, error)
            : this.answered(batch, [Infinity, BatchState.Ran], sentAt, given),
        );
      },
    );
  }

  /** Removing one's own field is right in any epoch, at any time, so it needs none of the script's checks. */
  private sendPlain(pending: Pending): void {
    const { key, id, script } = pending.operation;
    const answered = (removed: unknown): void => {
      this.landed(1);
      if (removed === 1) pending.resolve(pending.operation.decode(Code.Ok, this.server));
      else this.requeue([pending]);
    };
    this.server.connection
      .call('hdel', [key, id])
      .then(answered, (error: Error) =>
        error.message.startsWith('WRONGTYPE') ? answered(0) : this.refused([pending], script, error),
      );
  }

  private async sealAndRequeue(batch: Pending[], seal: Seal): Promise<void> {
    const verdict = await this.server.seals.apply(seal).catch((error: Error) => error);
    this.landed(batch.length);
    if (verdict === false) this.server.doubt();
    if (verdict instanceof Error) fail(batch, failure(verdict, false));
    else this.requeue(batch);
  }

  private answered(batch: Pending[], reply: unknown[], sentAt: number, verdict: Verdict): void {
    const { server } = this;
    const [time, state] = reply as number[];
    this.landed(batch.length);
    server.answered(sentAt, time, state);
    if (state === BatchState.Changed || verdict === false) server.doubt();
    if (state >= BatchState.Late || verdict === false) return this.requeue(batch);
    if (verdict !== true) return fail(batch, failure(verdict, true));

    for (const [index, { operation, resolve }] of batch.entries()) {
      const outcome = reply[index + 2] as Outcome | string;
      if (typeof outcome === 'string') resolve(failure(new Error(outcome), true));
      else resolve(outcome === Code.Quiet ? server.quietFailure() : operation.decode(outcome, server));
    }
    if (reply.length === batch.length + 2) return;
    const extras = reply.slice(batch.length + 2);
    if (typeof extras.at(-1) === 'string') server.receive(extras.pop() as string);
    const undone = new Set(extras.map((number) => batch[(number as number) - 1].operation.key));
    for (const key of undone) void this.context.submit(tidy(key));
  }

  private refused(batch: Pending[], script: Script, error: Error, check?: Check): void {
    const { server } = this;
    const { key } = batch[0].operation;
    const { message } = error;
    this.landed(batch.length);
    if (!isReplyError(error)) return fail(batch, failure(error, true));
    if (message.includes('NOSCRIPT')) {
      if (!this.loaded.delete(script) && script !== batch[0].operation.script) server.doubt(script);
      this.requeue(batch);
    } else if (/^(MOVED|ASK) /.test(message)) {
      for (const pending of batch) server.redirect(pending, error);
    } else if (batch.length > 1 && /^(TRYAGAIN|NOPERM)|CROSSSLOT/.test(message)) {
      for (const pending of batch) pending.alone = true;
      this.requeue(batch);
    } else if (message.includes('CROSSSLOT') && check && calculateSlot(check.key) === calculateSlot(key)) {
      fail(batch, failure(otherHashing(key), false, RETRY_LATER));
    } else {
      // A name may lead to the new primary by now. The other two show a server that is not the one probed.
      if (/READONLY|CROSSSLOT|ACL failure/.test(message)) server.startOver(error);
      fail(batch, failure(error, false));
    }
  }

  /** A request on a connection that broke may still arrive, after its claim has ended, until it expires. */
  private withdrawStrays(batch: Pending[], expiresAt: number): void {
    const claims = batch.flatMap(({ operation }) => (operation.expiresAt && operation.claim) || []);
    if (claims.length === 0) return;
    const withdraw = (): void => {
      for (const claim of claims) if (!claim.active) this.context.instance.withdraw(claim);
    };
    new Alarm(withdraw, false).at(expiresAt + RETRY_LATER);
  }

  private landed(count: number): void {
    this.inFlight -= count;
    if (this.waiting() > 0) this.schedule();
  }

  /** For operations that did not count. Bounded, so that each gets its answer. */
  private requeue(batch: Pending[]): void {
    const again = batch.filter((pending) => ++pending.refusals <= REFUSALS_MAX);
    const spent = batch.filter(({ refusals }) => refusals > REFUSALS_MAX);
    if (spent.length > 0) fail(spent, failure(new Error('Redis kept turning the request away'), true));
    for (const queue of [this.upkeep, this.requests]) {
      // Behind the earlier batches that came back, and ahead of what has never been sent.
      const unsent = queue.findIndex(({ refusals }) => refusals === 0);
      queue.splice(
        unsent < 0 ? queue.length : unsent,
        0,
        ...again.filter((each) => this.queueOf(each) === queue),
      );
    }
    this.schedule();
  }
}

function isPlain(batch: Pending[]): boolean {
  return batch.length === 1 && batch[0].operation.plain === true && batch[0].refusals === 0;
}

/** One that was turned away may have been applied all the same, by a server that was not believed. */
function fail(batch: Pending[], failed: Failure): void {
  for (const { resolve, refusals } of batch) resolve(refusals > 0 ? { ...failed, sent: true } : failed);
}
