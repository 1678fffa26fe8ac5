import calculateSlot from 'cluster-key-slot';
import { Alarm, alarmAfterReading, now } from '../../../core/time/clock.js';
import { type Failure, failure } from '../../../core/contract/store.js';
import { CATCH_UP, DEFAULT_WAIT, RETRY_LATER, UNREADY_WAIT } from '../../../core/time/time-limits.js';
import { type Check, encodeBatch, split } from './batch.js';
import type { BatchServer } from './batch-server.js';
import { inOneWrite, isReplyError } from '../connection/ioredis.js';
import { tidy } from '../features/lock-operations.js';
import { BATCH_BYTES, Lanes } from './lanes.js';
import { type Context, type Operation, type Outcome, type Pending, REFUSALS_MAX } from './operation.js';
import { BatchState, Code, type Script } from '../scripts/script.js';
import type { Verdict } from '../recovery/batch-checks.js';
import { otherHashing, type Seal } from '../recovery/seals.js';

/** The bytes a millisecond, 2 Mbit/s, at which a batch that is larger than usual is still expected to get through. */
const SLOW_LINK = 250;

const TOO_LATE = failure(new Error('the request waited too long behind others on its way to Redis'), false);

/** Gathers the operations of one turn of the event loop into script calls to one server. */
export class Batcher {
  private readonly lanes = new Lanes();
  private readonly loaded = new Set<Script>();
  private readonly unready = alarmAfterReading(() => this.failWaiting());
  private scheduled = false;
  private closed = false;

  constructor(
    private readonly context: Context,
    private readonly server: BatchServer,
  ) {}

  add(pending: Pending): void {
    this.lanes.add(pending);
    this.schedule();
  }

  flush(): void {
    if (this.closed) return this.failWaiting();
    const { lanes } = this;
    if (lanes.waiting === 0) return this.unready.clear();
    const accepts = this.server.accepts();
    while (accepts !== 'none' && lanes.waiting > 0) {
      const taken = lanes.take(accepts === 'upkeep', this.isWanted);
      if (taken.length === 0) break;
      this.dispatch(taken);
    }
    if (lanes.waiting > 0) this.unready.by(now() + UNREADY_WAIT);
    else this.unready.clear();
  }

  close(): void {
    this.closed = true;
    this.unready.clear();
    this.flush();
  }

  /**
   * An idle connection is used at once. On a busy one the batch waits until the end of this turn of the event loop,
   * so that it gathers the operations of all HTTP requests that arrived in it.
   */
  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    const flush = (): void => {
      this.scheduled = false;
      this.flush();
    };
    if (this.lanes.inFlight === 0) process.nextTick(flush);
    else setImmediate(flush);
  }

  private failWaiting(): void {
    const obstacle = this.server.obstacle();
    if (!obstacle) return this.flush();
    fail(this.lanes.takeAll(), failure(obstacle, false));
  }

  private readonly isWanted = ({ operation, resolve }: Pending): boolean => {
    const { claim, expiresAt = Infinity } = operation;
    const ended = claim ? !claim.active : expiresAt < Infinity && expiresAt < now();
    const refusal = ended ? TOO_LATE : this.server.refusal(operation);
    if (refusal) resolve(refusal);
    return !refusal;
  };

  private dispatch(all: Pending[]): void {
    const { server } = this;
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
    const named = server.membership.namedScript(operations[0].script);
    const script = named ?? operations[0].script;
    const cached = named !== undefined || this.loaded.has(script);
    if (!cached) this.loaded.add(script);

    const latest = Math.max(...operations.map(({ expiresAt }) => expiresAt ?? -Infinity));
    const expiresAt = latest === -Infinity ? sentAt + DEFAULT_WAIT : Math.max(latest, sentAt + CATCH_UP);
    const seal = server.checks.sealOf(operations[0]);
    const header = server.checks.header(sentAt, expiresAt, seal);
    const args = encodeBatch(cached ? script.sha : script.text, header, operations);
    if (!server.expires) {
      for (const { key, keepFor } of operations) if (keepFor) this.context.sweepLater(key, keepFor);
    }
    if (batch[0].asking) server.connection.call('asking').catch(() => undefined);
    server.connection.call(cached ? 'evalsha' : 'eval', args, travelTime(operations)).then(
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
      this.landed([pending]);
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
    const verdict = await this.server.checks.seals.apply(seal).catch((error: Error) => error);
    this.landed(batch);
    if (verdict === false) this.server.membership.doubt();
    if (verdict instanceof Error) fail(batch, failure(verdict, false));
    else this.requeue(batch);
  }

  private answered(batch: Pending[], reply: unknown[], sentAt: number, verdict: Verdict): void {
    const { server } = this;
    const [time, state] = reply as number[];
    this.landed(batch);
    server.checks.answered(sentAt, time, state);
    if (state === BatchState.Changed || verdict === false) server.membership.doubt();
    if (state >= BatchState.Late || verdict === false) return this.requeue(batch);
    if (verdict !== true) return fail(batch, failure(verdict, true));

    for (const [index, { operation, resolve }] of batch.entries()) {
      const outcome = reply[index + 2] as Outcome | string;
      if (typeof outcome === 'string') resolve(failure(new Error(outcome), true));
      else resolve(outcome === Code.Quiet ? server.quietFailure() : operation.decode(outcome, server));
    }
    if (reply.length === batch.length + 2) return;
    const extras = reply.slice(batch.length + 2);
    if (typeof extras.at(-1) === 'string') server.membership.subscriber?.receive(extras.pop() as string);
    const undone = new Set(extras.map((number) => batch[(number as number) - 1].operation.key));
    for (const key of undone) void this.context.submit(tidy(key));
  }

  private refused(batch: Pending[], script: Script, error: Error, check?: Check): void {
    const { server } = this;
    const { key } = batch[0].operation;
    const { message } = error;
    this.landed(batch);
    if (!isReplyError(error)) return fail(batch, failure(error, true));
    if (message.includes('NOSCRIPT')) {
      if (!this.loaded.delete(script) && script !== batch[0].operation.script)
        server.membership.doubt(script);
      this.requeue(batch);
    } else if (/^(MOVED|ASK) /.test(message)) {
      for (const pending of batch) server.redirect(pending, error);
    } else if (batch.length > 1 && /^(TRYAGAIN|NOPERM)|CROSSSLOT/.test(message)) {
      for (const pending of batch) pending.alone = true;
      this.requeue(batch);
    } else if (message.includes('CROSSSLOT') && check && calculateSlot(check.key) === calculateSlot(key)) {
      fail(batch, failure(otherHashing(key), false, RETRY_LATER));
    } else {
      // After READONLY the host name may lead to the new primary. The other two errors show that the server is no
      // longer the one that was probed.
      if (/READONLY|CROSSSLOT|ACL failure/.test(message)) server.membership.startOver(error);
      fail(batch, failure(error, false));
    }
  }

  /**
   * A request on a connection that broke may still reach Redis until it expires, and be granted although its call
   * has ended. So the claims that have ended by then are withdrawn once more.
   */
  private withdrawStrays(batch: Pending[], expiresAt: number): void {
    const claims = batch.flatMap(({ operation }) => (operation.expiresAt && operation.claim) || []);
    if (claims.length === 0) return;
    const withdraw = (): void => {
      for (const claim of claims) if (!claim.active) this.context.instance.withdraw(claim);
    };
    new Alarm(withdraw, false).at(expiresAt + RETRY_LATER);
  }

  private landed(batch: Pending[]): void {
    this.lanes.landed(batch);
    if (this.lanes.waiting > 0) this.schedule();
  }

  /** Sends again operations that Redis turned away, or whose reply was not believed. After a few times they fail. */
  private requeue(batch: Pending[]): void {
    const again = batch.filter((pending) => ++pending.refusals <= REFUSALS_MAX);
    const spent = batch.filter(({ refusals }) => refusals > REFUSALS_MAX);
    if (spent.length > 0) fail(spent, failure(new Error('Redis kept turning the request away'), true));
    this.lanes.putBack(again);
    this.schedule();
  }
}

/** How long a batch may take to reach Redis, in silence. Only a large result that is saved whole needs any time. */
function travelTime(operations: Operation[]): number {
  const bytes = operations[0].id.length;
  return bytes > 2 * BATCH_BYTES ? bytes / SLOW_LINK : 0;
}

function isPlain(batch: Pending[]): boolean {
  return batch.length === 1 && batch[0].operation.plain === true && batch[0].refusals === 0;
}

/** An operation that was sent before counts as `sent`, since a server that was not believed may have applied it. */
function fail(batch: Pending[], failed: Failure): void {
  for (const { resolve, refusals } of batch) resolve(refusals > 0 ? { ...failed, sent: true } : failed);
}
