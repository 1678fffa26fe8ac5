// Redis answers one connection's commands in order, so whatever has been sent holds up all that follows it.
// Each kind of operation therefore has only so much on its way, and the rest waits here, where others can pass it.
import type { Operation, Pending } from './operation.js';

/**
 * A batch takes up to half of the operations that are under way, within these bounds, so that Redis works on one half
 * while Node handles the other. Smaller batches are answered several at once, and Redis then waits for Node.
 */
const [BATCH_LEAST, BATCH_MOST] = [64, 128];
/** The most that one batch sends. Its reply is the only sign that those bytes got through, so it must come soon. */
export const BATCH_BYTES = 32 * 1024;

/** How much may be on its way: of operations without a result, and in each direction of results and of later pieces. */
const OPERATIONS_MAX = 1024;
const RESULT_BYTES_MAX = 512 * 1024;
const BULK_BYTES_MAX = 128 * 1024;

interface Lane {
  readonly waiting: Pending[];
  /** What may still be sent. Two lanes can share it. */
  readonly budget: { left: number };
  /** Its operations ask for something new, so they wait while the server takes only upkeep. */
  readonly asksNew: boolean;
}

/** The operations for one server that have not been sent, in the order in which they should be. */
export class Lanes {
  /** How many operations wait here, and how many have been taken and not yet answered. */
  waiting = 0;
  inFlight = 0;
  private readonly plain = pairOfLanes({ left: OPERATIONS_MAX });
  private readonly results = pairOfLanes({ left: RESULT_BYTES_MAX }, { left: RESULT_BYTES_MAX });
  private readonly bulk = pairOfLanes({ left: BULK_BYTES_MAX }, { left: BULK_BYTES_MAX });
  private readonly inOrder = [
    this.plain.upkeep,
    this.results.upkeep,
    this.plain.requests,
    this.results.requests,
    this.bulk.upkeep,
    this.bulk.requests,
  ];

  add(pending: Pending): void {
    this.laneOf(pending.operation).waiting.push(pending);
    this.waiting++;
  }

  /** Puts operations that were turned away behind the earlier such ones, and ahead of what has never been sent. */
  putBack(batch: Pending[]): void {
    for (const lane of this.inOrder) {
      const own = batch.filter(({ operation }) => this.laneOf(operation) === lane);
      const unsent = lane.waiting.findIndex(({ refusals }) => refusals === 0);
      lane.waiting.splice(unsent < 0 ? lane.waiting.length : unsent, 0, ...own);
    }
    this.waiting += batch.length;
  }

  /** Takes the next batch, which is empty if nothing may be sent. What is not `wanted` is dropped. */
  take(upkeepOnly: boolean, wanted: (pending: Pending) => boolean): Pending[] {
    const batch: Pending[] = [];
    const size = Math.min(Math.max((this.waiting + this.inFlight) / 2, BATCH_LEAST), BATCH_MOST);
    let bytes = 0;
    for (const { waiting, budget, asksNew } of this.inOrder) {
      if (waiting.length === 0 || (upkeepOnly && asksNew)) continue;
      let taken = 0;
      for (; taken < waiting.length && batch.length < size && budget.left > 0; taken++) {
        const { operation } = waiting[taken];
        const length = operation.key.length + operation.id.length;
        if (batch.length > 0 && bytes + length > BATCH_BYTES) break;
        if (!wanted(waiting[taken])) continue;
        batch.push(waiting[taken]);
        bytes += length;
        budget.left -= weightOf(operation);
      }
      waiting.splice(0, taken);
      this.waiting -= taken;
    }
    this.inFlight += batch.length;
    return batch;
  }

  takeAll(): Pending[] {
    this.waiting = 0;
    return this.inOrder.flatMap(({ waiting }) => waiting.splice(0));
  }

  /** These operations have been answered, or never will be. */
  landed(batch: Pending[]): void {
    for (const { operation } of batch) this.laneOf(operation).budget.left += weightOf(operation);
    this.inFlight -= batch.length;
  }

  private laneOf({ bytes, bulk, expiresAt }: Operation): Lane {
    const carriers = bulk ? this.bulk : this.results;
    const pair = bytes === undefined ? this.plain : carriers;
    return expiresAt === undefined ? pair.upkeep : pair.requests;
  }
}

/** A lane for upkeep, such as renewals, releases and saves, and one for requests. */
function pairOfLanes(budget: Lane['budget'], requestBudget = budget): { upkeep: Lane; requests: Lane } {
  return {
    upkeep: { waiting: [], budget, asksNew: false },
    requests: { waiting: [], budget: requestBudget, asksNew: true },
  };
}

/** A tiny result counts as more than it is, so that the number of those on their way is bounded too. */
function weightOf({ bytes }: Operation): number {
  return bytes === undefined ? 1 : Math.max(bytes, RESULT_BYTES_MAX / OPERATIONS_MAX);
}
