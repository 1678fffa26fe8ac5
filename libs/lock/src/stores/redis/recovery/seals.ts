// Behind one address, a flush reaches each shard in its own time, so the record cannot speak for another shard's keys.
// Nor can we tell which slots share a shard. So each slot in use gets a key, its seal, which a flush takes with the locks.
import { randomBytes } from 'node:crypto';
import calculateSlot from 'cluster-key-slot';
import type { Check } from '../batching/batch.js';
import type { Connection } from '../connection/connection.js';
import type { Names } from '../names.js';
import type { Script } from '../scripts/script.js';
import { CLOSE_SEAL, ENTER_SEAL, MAKE_SEAL } from '../scripts/seals.js';
import { SetupError } from '../setup-error.js';

/** A slot's seal in one epoch, and the record in which it is entered. */
export interface Seal extends Check {
  readonly record: string;
}

/** For a key that Redis does not keep in the slot of its seal. */
export function otherHashing(name: string): SetupError {
  return new SetupError(
    `Redis does not hash "${name}" as Redis Cluster does, so a flush could let two holders in. ` +
      "Give the database Redis's own hashing policy, and a key at most one {hash tag}, which is not empty",
  );
}

/** Names the seal of each slot, and seals a slot that a script has found unsealed. */
export class Seals {
  /** By slot, the number in its seal's name. */
  private readonly numbers = new Map<number, number>();
  private tried = 0;
  private readonly underWay = new Map<string, Promise<boolean>>();

  constructor(
    private readonly names: Names,
    private readonly connection: Connection,
  ) {}

  /** The name of the seal in the slot of `key`. Every instance finds the same one. */
  nameFor(key: string): string {
    const slot = calculateSlot(key);
    while (!this.numbers.has(slot)) {
      const found = calculateSlot(this.names.seal(this.tried));
      if (!this.numbers.has(found)) this.numbers.set(found, this.tried);
      this.tried++;
    }
    return this.names.seal(this.numbers.get(slot)!);
  }

  /** Makes the seal valid. Gives `false` if its epoch is over, as it is once a slot has lost its seal. */
  apply(seal: Seal): Promise<boolean> {
    const job = `${seal.epochId} ${seal.key}`;
    const applied = this.underWay.get(job) ?? this.make(seal).finally(() => this.underWay.delete(job));
    this.underWay.set(job, applied);
    return applied;
  }

  /** Each step can be repeated by any instance, so a death halfway holds nobody up. */
  private async make({ key, epochId, record }: Seal): Promise<boolean> {
    const serial = (await this.run(MAKE_SEAL, key, randomBytes(6).toString('base64url'))) as string;
    if ((await this.run(ENTER_SEAL, record, epochId, String(calculateSlot(key)), serial)) === 0) return false;
    await this.run(CLOSE_SEAL, key, epochId, serial);
    return true;
  }

  private run({ text }: Script, key: string, ...args: string[]): Promise<unknown> {
    return this.connection.call('eval', [text, 1, key, ...args]);
  }
}
