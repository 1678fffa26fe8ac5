import calculateSlot from 'cluster-key-slot';
import { failure } from '../../core/store.js';
import { now, Timed } from '../../core/timed.js';
import { type Connection, isReplyError } from './connection.js';
import type { Context, Operation, Outcome, ServerState } from './context.js';
import { settling } from './operations.js';
import { Batch, Code, type Script } from './scripts/script.js';

/** Keeps one script call short, and lets Redis work on one batch while Node builds the next. */
const BATCH_MAX = 64;
/** Operations beyond this wait here, where a renewal can overtake them. */
const IN_FLIGHT_MAX = 1024;
/** How long operations wait for a server that is not ready, before their callers are told. */
const PATIENCE = 400;
/** No server is demoted, emptied and promoted again in less. */
const HISTORY_GOOD_FOR = 10;

export type Redirect = (operation: Operation, error: Error) => void;

/** What an outbox needs of its server. */
export interface Peer extends ServerState {
  readonly connection: Connection;
  readonly terms: string;
  readonly replid: string;
  offset: number;
  obstacle(): Error | undefined;
  refusal(): Error | undefined;
  trusted(): boolean;
  doubt(): void;
  /** Takes wake-ups that came with a reply. */
  receive(news: string): void;
}

const NOT_WANTED = failure(new Error('the claim has ended'), false);

/** Gathers the operations of one turn of the event loop into script calls to one server. */
export class Outbox extends Timed {
  private urgent: Operation[] = [];
  private normal: Operation[] = [];
  private readonly loaded = new Set<Script>();
  private inFlight = 0;
  private scheduled = false;
  private closed = false;
  /** By the server's clock. */
  private checkedUntil = 0;

  constructor(
    private readonly context: Context,
    private readonly server: Peer,
    private readonly redirect: Redirect | undefined,
  ) {
    super();
  }

  add(operation: Operation): void {
    (operation.takes ? this.normal : this.urgent).push(operation);
    this.schedule();
  }

  readonly flush = (): void => {
    this.scheduled = false;
    if (this.urgent.length + this.normal.length === 0) return this.sleep();
    if (this.server.obstacle()) return this.closed ? this.wake() : this.wakeBy(now() + PATIENCE);
    this.sleep();
    while (this.inFlight < IN_FLIGHT_MAX && this.urgent.length + this.normal.length > 0)
      this.dispatch(this.take());
  };

  wake(): void {
    const obstacle = this.server.obstacle();
    if (!obstacle) return this.flush();
    const refused = failure(obstacle, false);
    for (const operation of [...this.urgent.splice(0), ...this.normal.splice(0)]) operation.fail(refused);
  }

  close(): void {
    this.closed = true;
    this.sleep();
    this.schedule();
  }

  /** An idle connection is used at once. A busy one waits for the loop, as each HTTP request has its own callback. */
  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    if (this.inFlight === 0) process.nextTick(this.flush);
    else setImmediate(this.flush);
  }

  private take(): Operation[] {
    const taken = this.urgent.splice(0, BATCH_MAX);
    if (taken.length < BATCH_MAX) taken.push(...this.normal.splice(0, BATCH_MAX - taken.length));
    const refusal = this.server.refusal();
    return taken.filter((operation) => {
      if (operation.claim?.active === false) operation.fail(NOT_WANTED);
      else if (refusal && operation.takes) operation.fail(failure(refusal, false, 1000));
      else return true;
      return false;
    });
  }

  private dispatch(operations: Operation[]): void {
    if (operations.length === 0) return;
    if (
      !this.redirect &&
      operations.every(({ script, alone }) => !alone && script === operations[0].script)
    ) {
      return this.send(operations);
    }
    const batches = new Map<unknown, Operation[]>();
    for (const operation of operations) {
      const slot = this.redirect ? calculateSlot(operation.key) : 0;
      const group = operation.alone ? operation : operation.script === operations[0].script ? slot : ~slot;
      if (!batches.get(group)?.push(operation)) batches.set(group, [operation]);
    }
    // One write for them all.
    const { stream } = this.server.connection.client!;
    stream.cork();
    for (const batch of batches.values()) this.send(batch);
    stream.uncork();
  }

  private send(batch: Operation[]): void {
    const { server } = this;
    const { script, asking } = batch[0];
    this.inFlight += batch.length;
    if (asking) server.connection.call('asking', []).catch(() => undefined);
    if (batch.length === 1 && batch[0].plain) return this.sendPlain(batch);
    const sentAt = now();
    const cached = this.loaded.has(script);
    const args: (string | number)[] = [cached ? script.sha : script.text, batch.length];
    for (const { key } of batch) args.push(key);
    args.push(
      Math.floor(sentAt),
      Math.floor(server.connection.patientUntil + server.offset),
      this.checkedUntil,
      server.replid,
      server.terms,
    );
    for (const { id } of batch) args.push(id);
    args.push(batch[0].what);
    for (let index = 1; index < batch.length; index++) {
      if (batch[index].what !== batch[index - 1].what) args.push(index, batch[index].what);
    }
    if (!cached) this.loaded.add(script);
    server.connection.send(
      cached ? 'evalsha' : 'eval',
      args,
      (reply) => this.answered(batch, Array.isArray(reply) ? reply : [Infinity, Batch.Ran, reply], sentAt),
      (error) => this.refused(batch, error),
    );
  }

  /** Removing one's own field is right in any history, at any time, so it needs none of the script's checks. */
  private sendPlain(batch: Operation[]): void {
    const [operation] = batch;
    const answered = (removed: unknown): void => {
      this.landed(batch);
      operation.plain = false;
      if (removed === 1) operation.succeed(Code.Ok, this.server);
      else this.requeue(batch);
    };
    this.server.connection.send('hdel', [operation.key, operation.id], answered, (error) =>
      error.message.startsWith('WRONGTYPE') ? answered(0) : this.refused(batch, error),
    );
  }

  private answered(batch: Operation[], reply: unknown[], sentAt: number): void {
    const { server } = this;
    const [time, state] = reply as number[];
    this.landed(batch);
    // The smallest estimate is the truest, unless the clock has jumped.
    if (state === Batch.Late || time - sentAt < server.offset) server.offset = time - sentAt;
    if (state === Batch.Checked) this.checkedUntil = time + HISTORY_GOOD_FOR;
    if (state === Batch.Changed) server.doubt();
    if (state >= Batch.Late) return this.requeue(batch);
    if (!server.trusted()) return this.fail(batch, server.obstacle()!, true);

    for (let index = 0; index < batch.length; index++) {
      const outcome = reply[index + 2] as Outcome | string;
      if (typeof outcome === 'string') batch[index].fail(failure(new Error(outcome), true));
      else batch[index].succeed(outcome, server);
    }
    if (typeof reply.at(-1) === 'string' && reply.length > batch.length + 2)
      server.receive(reply.pop() as string);
    if (reply.length === batch.length + 2) return;
    const undone = new Set(reply.slice(batch.length + 2).map((number) => batch[(number as number) - 1].key));
    for (const key of undone) this.context.submit(settling(key));
  }

  private refused(batch: Operation[], error: Error): void {
    this.landed(batch);
    if (!isReplyError(error)) return this.fail(batch, error, true);
    const [code] = error.message.split(' ', 1);
    if (code === 'NOSCRIPT') {
      this.loaded.delete(batch[0].script);
      this.requeue(batch);
    } else if (this.redirect && (code === 'MOVED' || code === 'ASK')) {
      for (const operation of batch) this.redirect(operation, error);
    } else if (batch.length > 1 && (code === 'TRYAGAIN' || code === 'CROSSSLOT' || code === 'NOPERM')) {
      for (const operation of batch) operation.alone = true;
      this.requeue(batch);
    } else {
      // A name may lead to the new primary by now.
      if (code === 'READONLY') this.server.connection.drop(error);
      this.fail(batch, error, false);
    }
  }

  private landed(batch: Operation[]): void {
    this.inFlight -= batch.length;
    if (this.urgent.length + this.normal.length > 0) this.schedule();
  }

  /** For operations that certainly did not run. Bounded, so that each gets its answer. */
  private requeue(batch: Operation[]): void {
    const again = batch.filter((operation) => ++operation.redirects <= 3);
    this.fail(
      batch.filter(({ redirects }) => redirects > 3),
      new Error('Redis kept turning the request away'),
      false,
    );
    for (const queue of [this.urgent, this.normal]) {
      // Behind the earlier batches that came back, and ahead of what has never been sent.
      const unsent = queue.findIndex(({ redirects }) => redirects === 0);
      const own = again.filter(({ takes }) => takes === (queue === this.normal));
      queue.splice(unsent < 0 ? queue.length : unsent, 0, ...own);
    }
    this.schedule();
  }

  private fail(batch: Operation[], cause: Error, sent: boolean): void {
    const failed = failure(cause, sent);
    for (const operation of batch) operation.fail(failed);
  }
}
