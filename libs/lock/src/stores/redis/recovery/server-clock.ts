/** Converts local times to a server's clock. A result is late by one request's travel time, and never early. */
export class ServerClock {
  private offset = 0;

  at(localTime: number): number {
    return localTime + this.offset;
  }

  /** The other way round. A result is early by that travel time, and never late. */
  localTime(serverTime: number): number {
    return serverTime - this.offset;
  }

  /** A request that was sent at the local time `sentAt` ran at `serverTime`. */
  set(sentAt: number, serverTime: number): void {
    this.offset = serverTime - sentAt;
  }

  /** Like `set`, but only if that request travelled faster, which makes it the better measurement. */
  refine(sentAt: number, serverTime: number): void {
    this.offset = Math.min(this.offset, serverTime - sentAt);
  }
}
