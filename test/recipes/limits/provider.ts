/** A provider that answers 429 beyond 60 requests and 40,000 tokens in any window, or 8 calls at once. */
export class Provider {
  readonly served: { at: number; number: number; tokens: number }[] = [];
  refused = 0;
  private inside = 0;

  constructor(readonly per: number) {}

  /** The options of `pace` that match it. */
  get terms() {
    const { per } = this;
    return { limits: { requests: { limit: 60, per }, tokens: { limit: 40_000, per } }, concurrency: 8 };
  }

  async serve(number: number, tokens: number): Promise<number> {
    const at = performance.now();
    const recent = this.served.filter((call) => call.at > at - this.per);
    const used = recent.reduce((total, call) => total + call.tokens, tokens);
    if (recent.length >= 60 || used > 40_000 || this.inside >= 8) {
      this.refused++;
      return 429;
    }
    this.served.push({ at, number, tokens });
    this.inside++;
    await new Promise((resolve) => setTimeout(resolve, 20));
    this.inside--;
    return 200;
  }

  /**
   * How much of the tighter limit it got, if all calls cost the same. Calls come in bursts, so this compares each with
   * the call at the same point of a later burst.
   */
  get share(): number {
    const { served, per } = this;
    const burst = served.filter(({ at }) => at < served[0].at + per).length;
    const apart = burst * Math.floor((served.length - 1) / burst);
    const spans = served.slice(apart).map(({ at }, index) => at - served[index].at);
    const callsPerWindow = (apart * per * spans.length) / spans.reduce((total, span) => total + span);
    return callsPerWindow / Math.min(60, 40_000 / served[0].tokens);
  }
}
