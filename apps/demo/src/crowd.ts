import type { Socket } from 'node:net';
import { setTimeout } from 'node:timers/promises';
import { format } from 'node:url';
import { BadGatewayException, createParamDecorator, HttpException, Inject, Injectable } from '@nestjs/common';
import { SETTINGS, type Settings } from './settings';
import type { Span } from './work';

const ARRIVAL_GAP_MS = 15;
/** Longer than a request waits for its turn, and shorter than the page waits, so that it hears who is at fault. */
const ANSWER_LIMIT_MS = 9000;

/** Arguments are worked out before a lock or a turn is asked for, so this is when the wait began. */
export const Arrival = createParamDecorator(() => Date.now());

/** One request of a crowd: the instance that served it, when it arrived there, and when its work ran. */
export interface Visit extends Span {
  instance: string;
  asked: number;
}

/** Sends many requests for the page. A browser would send only six to a host at a time. */
@Injectable()
export class Crowd {
  constructor(@Inject(SETTINGS) private readonly settings: Settings) {}

  /**
   * Posts to this instance, which `socket` has reached, and to the other by turns.
   * Gives the answers in order of arrival, with their times in milliseconds since the first one.
   */
  async send<T extends Visit>(socket: Socket, path: string, count: number): Promise<T[]> {
    const self = format({ protocol: 'http', hostname: socket.localAddress, port: socket.localPort });
    const instances = [self, this.settings.peerUrl ?? self];
    const requests = Array.from({ length: count }, async (_, index) => {
      await setTimeout(index * ARRIVAL_GAP_MS);
      return post<T>(new URL(path, instances[index % 2]));
    });

    // A silent instance is reported first: requests that queue behind its own fail sooner, but only with 409.
    for (const result of await Promise.allSettled(requests)) {
      if (result.status === 'rejected' && result.reason instanceof BadGatewayException) throw result.reason;
    }
    const visits = (await Promise.all(requests)).sort((a, b) => a.asked - b.asked);
    const start = visits[0].asked;
    return visits.map((visit) => ({
      ...visit,
      asked: visit.asked - start,
      began: visit.began - start,
      ended: visit.ended - start,
    }));
  }
}

async function post<T>(url: URL): Promise<T> {
  const signal = AbortSignal.timeout(ANSWER_LIMIT_MS);
  const response = await fetch(url, { method: 'POST', signal }).catch((cause: unknown) => {
    throw new BadGatewayException('The other instance does not answer', { cause });
  });
  if (!response.ok) throw new HttpException((await response.json()) as object, response.status);
  return (await response.json()) as T;
}
