import type { RedisOptions } from 'ioredis';
import type { Endpoint } from '../connection/connection.js';
import type { Context } from '../batching/operation.js';
import { wholeKeyspace } from './placement.js';
import { Server } from '../server.js';

/** Knows which server has which key. */
export interface Topology {
  route(key: string): Server | undefined;
  servers(): Server[];
  /** Why some keys have no server, if so. */
  gap(): Error | undefined;
  /** `leave`: the others need not wait for this instance after a loss of data. */
  close(leave: boolean): Promise<void>;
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

/** One address, whatever is behind it. */
export class Standalone implements Topology {
  private readonly server: Server;

  constructor(context: Context, endpoint: Endpoint) {
    this.server = new Server(context, endpoint, wholeKeyspace());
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

  close(leave: boolean): Promise<void> {
    return this.server.close(leave);
  }
}
