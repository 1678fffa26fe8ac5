import calculateSlot from 'cluster-key-slot';
import type { Argument } from '../connection/ioredis.js';
import type { Operation, Pending } from './operation.js';

/** A hash in which the script must find the id of an epoch: the server's record, or a slot's seal. */
export interface Check {
  readonly key: string;
  readonly epochId: string;
}

/** What a batch says besides its operations. Times are by the server's clock, except `sentAt`. */
export interface Header {
  /** By the sender's clock. The script only stores it, and compares it with the same sender's other times. */
  readonly sentAt: number;
  /** A batch that arrives after this does nothing. */
  readonly notAfter: number;
  /** Until when `replid` need not be checked again. */
  readonly checkedUntil: number;
  /** The start of the `master_replid` that the sender knows, or '' if a failover is noticed in another way. */
  readonly replid: string;
  readonly check?: Check;
  /** Whether keys may have an expiry in Redis. */
  readonly expires: boolean;
  /** One of `Mode`. */
  readonly mode: string;
  /** The instance's id, its `host:pid` and its wake-up channel, with spaces between them. */
  readonly sender: string;
}

/** Splits operations into script calls. Each call has one script and, on a sharded server, one slot. */
export function split(all: Pending[], sharded: boolean): Iterable<Pending[]> {
  const [{ operation: first }] = all;
  if (!sharded && all.every(({ operation, alone }) => operation.script === first.script && !alone))
    return [all];
  const scripts = [...new Set(all.map(({ operation }) => operation.script))];
  const batches = new Map<Pending | number, Pending[]>();
  for (const pending of all) {
    const { key, script } = pending.operation;
    const slot = sharded ? calculateSlot(key) : 0;
    const group = pending.alone ? pending : slot * scripts.length + scripts.indexOf(script);
    if (!batches.get(group)?.push(pending)) batches.set(group, [pending]);
  }
  // An operation that needs its lock held goes behind the request for that lock, or it would be sent in vain.
  return [...batches.values()].sort(
    (one, other) => Number(one.some(usesLock)) - Number(other.some(usesLock)),
  );
}

function usesLock({ operation }: Pending): boolean {
  return operation.lock !== undefined;
}

/** The arguments of EVAL or EVALSHA, in the order in which `OPEN_BATCH` reads them. */
export function encodeBatch(source: string, header: Header, operations: readonly Operation[]): Argument[] {
  const { sentAt, notAfter, checkedUntil, replid, check, expires, mode, sender } = header;
  const targets: { key: string; id: string }[] = [...operations];
  for (const { lock } of operations) if (lock) targets.push(lock);
  const args: Argument[] = [source, targets.length + (check ? 1 : 0)];
  for (const { key } of targets) args.push(key);
  if (check) args.push(check.key);
  args.push(Math.floor(sentAt), Math.floor(notAfter), checkedUntil, replid, check?.epochId ?? '');
  args.push(expires ? 1 : 0, mode, sender);
  for (const { id } of targets) args.push(id);
  args.push(operations[0].action);
  for (let index = 1; index < operations.length; index++) {
    if (operations[index].action !== operations[index - 1].action) args.push(index, operations[index].action);
  }
  if (targets.length > operations.length) args.push(operations.length);
  return args;
}
