import { Injectable } from '@nestjs/common';
import { Database } from '../database';
import { work } from '../work';

const CALLS_A_SECOND = 4;
const SERVICE_MS = 200;
const REFUSAL_MS = 40;

/** Stands for another company's API. It counts each account's calls by itself, without the library. */
@Injectable()
export class Provider {
  constructor(private readonly database: Database) {}

  /** Gives the status of its answer. A call that it refuses counts too. */
  async call(account: string): Promise<200 | 429> {
    const now = Date.now();
    const arrivals = await this.database.append(`provider:${account}`, String(now));
    const allowed = arrivals.filter((at) => now - Number(at) < 1000).length <= CALLS_A_SECOND;
    await work(allowed ? SERVICE_MS : REFUSAL_MS);
    return allowed ? 200 : 429;
  }
}
