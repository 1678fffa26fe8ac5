// Finds the enclosure (see enclosure.ts) that a call of an idempotent method belongs to.
import { currentEnclosure, Enclosure } from './enclosure.js';

/** The calls of one method that are in its outer code. */
export class Enclosures {
  /** Those that have not reached the method yet, with their arguments. */
  private readonly arriving = new Map<Enclosure, unknown[]>();

  /** Runs `outerCode`, and holds its answer back until the method's result is stored. Only decorators have `args`. */
  run(outerCode: () => unknown, args?: unknown[]): unknown {
    const enclosure: Enclosure = new Enclosure(this, currentEnclosure(this), () =>
      this.arriving.delete(enclosure),
    );
    if (args) this.arriving.set(enclosure, args);
    return enclosure.run(outerCode);
  }

  /** The async context is not enough, since a decorator that queues calls starts one in the context of another. */
  arrive(args: unknown[]): Enclosure | undefined {
    const current = currentEnclosure(this);
    const found = current && this.fits(current, args) ? current : (this.firstToFit(args) ?? current);
    if (found) this.arriving.delete(found);
    return found;
  }

  private firstToFit(args: unknown[]): Enclosure | undefined {
    for (const enclosure of this.arriving.keys()) if (this.fits(enclosure, args)) return enclosure;
    return undefined;
  }

  /** The outer code may add an argument, or take one away. */
  private fits(enclosure: Enclosure, args: unknown[]): boolean {
    const given = this.arriving.get(enclosure);
    return given !== undefined && (areAmong(given, args) || areAmong(args, given));
  }
}

function areAmong(some: unknown[], all: unknown[]): boolean {
  return some.every((each) => each === undefined || all.includes(each));
}
