import type { RedisOptions } from 'ioredis';
import { Alarm, now } from '../../core/timed.js';
import { Connection } from './connection.js';
import type { Context } from './context.js';
import { Server } from './server.js';

/** How often witnesses are asked who the primary is. */
export const WITNESS_EVERY = 500;
/** How long their word is good for. */
export const TRUST = 1500;
/** How long a deposed primary can go on being believed: that trust, and a second for the news to spread. */
export const OVERLAP = TRUST + 1000;

/** Knows which server has which key. */
export interface Topology {
  route(key: string): Server | undefined;
  servers(): Server[];
  /** Why some keys have no server, if so. */
  gap(): Error | undefined;
  close(): void;
}

export interface Address {
  host: string;
  port: number;
}

export function nameOf({ host, port }: Address): string {
  return `${host}:${port}`;
}

export function translated(address: Address, natMap: RedisOptions['natMap']): Address {
  return (typeof natMap === 'function' ? natMap(nameOf(address)) : natMap?.[nameOf(address)]) ?? address;
}

/** The time at which the `needed`-th most recent of these testimonies was asked for. */
export function confirmedAt(witnesses: Witness<unknown>[], needed: number): number {
  return witnesses.map(({ askedAt }) => askedAt).sort((one, other) => other - one)[needed - 1] ?? -Infinity;
}

export class Standalone implements Topology {
  private readonly server: Server;

  constructor(context: Context, options: RedisOptions) {
    const memory = { returning: false, longest: 0, overlap: 0 };
    this.server = new Server(context, options, { memory, recordKey: () => context.names.server() });
  }

  route(): Server {
    return this.server;
  }

  servers(): Server[] {
    return [this.server];
  }

  gap(): undefined {
    return undefined;
  }

  close(): void {
    this.server.close();
  }
}

/** A server that is asked, twice a second, how it sees the others. Nobody waits for a slow one. */
export class Witness<View> {
  view: View | undefined;
  /** When the question that gave `view` was sent. */
  askedAt = -Infinity;
  private readonly connection: Connection;
  private readonly alarm = new Alarm(() => this.poll());
  private asking = false;

  constructor(
    options: RedisOptions,
    private readonly ask: (connection: Connection) => Promise<View>,
    private readonly heard: () => void,
  ) {
    this.connection = new Connection(options, { up: () => this.poll() });
  }

  get recent(): boolean {
    return now() - this.askedAt < TRUST;
  }

  get cause(): Error {
    return this.connection.cause;
  }

  poll(): void {
    if (this.asking || !this.connection.client) return;
    this.asking = true;
    const askedAt = now();
    this.alarm.in(WITNESS_EVERY);
    this.ask(this.connection).then(
      (view) => {
        this.asking = false;
        if (!this.connection.client) return;
        this.view = view;
        this.askedAt = askedAt;
        this.connection.proved();
        this.alarm.wakeAt(askedAt + WITNESS_EVERY);
        this.heard();
      },
      (error: Error) => {
        this.asking = false;
        if (this.connection.client) this.connection.drop(error);
      },
    );
  }

  close(): void {
    this.alarm.sleep();
    this.connection.close();
  }
}
