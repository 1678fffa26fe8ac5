import type { Answer, Claim, Reply } from '../contract/store.js';

/** With `ifHeld`, the store must fail the request unless that claim holds its lock at that very moment. */
export type HolderQuestion<T> = (expiresAt: number, ifHeld?: Claim) => Reply<Answer<T>>;

/**
 * The first thing that work asks the store under its lock. It is sent right behind the request for the lock, which
 * saves a round trip when the lock is free. Nothing rests on their order, since the store checks who holds the lock.
 */
export class Piggyback<T> {
  private early: Reply<Answer<T>> | undefined;

  constructor(private readonly question: HolderQuestion<T>) {}

  /**
   * Called with each request for the lock. An answer counts only for the request that it went with: before a later
   * one is granted, another caller may have held the lock.
   */
  follow(claim: Claim | undefined, expiresAt: number): void {
    this.early = claim && this.question(expiresAt, claim);
  }

  /** One attempt at the question, for the holder of the lock. */
  async ask(expiresAt: number): Reply<Answer<T>> {
    const { early } = this;
    this.early = undefined;
    const reply = await early;
    return reply?.status === 'ok' ? reply : this.question(expiresAt);
  }
}
