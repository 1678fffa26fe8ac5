import calculateSlot from 'cluster-key-slot';
import type { Argument } from '../connection/ioredis.js';
import type { Operation, Pending } from './operation.js';

/** A hash in which the script must find the id of an epoch: the server's record, or a slot's seal. */
export interface Check {
  readonly key: string;
  readonly epochId: string;
}

/** What a batch says besides its operations. `OPEN_BATCH` describes each. */
export interface Header {
  readonly sentAt: number;
  readonly notAfter: number;
  readonly checkedUntil: number;
  readonly replid: string;
  readonly check?: Check;
  readonly sender: string;
}

/** One call has one script, and on a sharded server one slot. */
export function split(all: Pending[], sharded: boolean): Iterable<Pending[]> {
  const scripts = [...new Set(all.map(({ operation }) => operation.script))];
  if (!sharded && scripts.length === 1 && !all.some(({ alone }) => alone)) return [all];
  const batches = new Map<Pending | number, Pending[]>();
  for (const pending of all) {
    const { key, script } = pending.operation;
    const slot = sharded ? calculateSlot(key) : 0;
    const group = pending.alone ? pending : slot * scripts.length + scripts.indexOf(script);
    if (!batches.get(group)?.push(pending)) batches.set(group, [pending]);
  }
  return batches.values();
}

/** The arguments of EVAL or EVALSHA, after the script. */
export function encodeBatch(source: string, header: Header, operations: readonly Operation[]): Argument[] {
  const { sentAt, notAfter, checkedUntil, replid, check, sender } = header;
  const args: Argument[] = [source, operations.length + (check ? 1 : 0)];
  for (const { key } of operations) args.push(key);
  if (check) args.push(check.key);
  args.push(Math.floor(sentAt), Math.floor(notAfter), checkedUntil, replid, check?.epochId ?? '', sender);
  for (const { id } of operations) args.push(id);
  args.push(operations[0].action);
  for (let index = 1; index < operations.length; index++) {
    if (operations[index].action !== operations[index - 1].action) args.push(index, operations[index].action);
  }
  return args;
}
