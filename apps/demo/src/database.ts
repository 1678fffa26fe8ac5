import { RedisService } from '@liaoliaots/nestjs-redis';
import { Injectable, ServiceUnavailableException } from '@nestjs/common';

const LIFETIME_SECONDS = 3600;

/** Stands for an application's database. An update is a read and then a write, so it needs a lock. */
export abstract class Database {
  abstract read<T>(name: string): Promise<T | undefined>;
  abstract write(name: string, value: unknown): Promise<void>;
  /** Adds to a list in one step, and gives the list. The pretend providers keep their records this way. */
  abstract append(name: string, entry: string): Promise<string[]>;
  abstract list(name: string): Promise<string[]>;
}

/** Keeps values under `demo:` for an hour, so that the demo leaves nothing in a borrowed Redis. */
@Injectable()
export class RedisDatabase implements Database {
  constructor(private readonly redis: RedisService) {}

  async read<T>(name: string): Promise<T | undefined> {
    const json = await this.redis.getOrThrow().get(`demo:${name}`).catch(unavailable);
    return json === null ? undefined : (JSON.parse(json) as T);
  }

  async write(name: string, value: unknown): Promise<void> {
    await this.redis
      .getOrThrow()
      .set(`demo:${name}`, JSON.stringify(value), 'EX', LIFETIME_SECONDS)
      .catch(unavailable);
  }

  async append(name: string, entry: string): Promise<string[]> {
    const key = `demo:${name}`;
    const steps = this.redis.getOrThrow().multi().rpush(key, entry).expire(key, LIFETIME_SECONDS);
    const replies = await steps.lrange(key, 0, -1).exec().catch(unavailable);
    return replies!.at(-1)![1] as string[];
  }

  list(name: string): Promise<string[]> {
    return this.redis.getOrThrow().lrange(`demo:${name}`, 0, -1).catch(unavailable);
  }
}

@Injectable()
export class MemoryDatabase implements Database {
  private readonly values = new Map<string, unknown>();
  private readonly lists = new Map<string, string[]>();

  async read<T>(name: string): Promise<T | undefined> {
    return this.values.get(name) as T | undefined;
  }

  async write(name: string, value: unknown): Promise<void> {
    this.values.set(name, value);
  }

  async append(name: string, entry: string): Promise<string[]> {
    const list = [...(this.lists.get(name) ?? []), entry];
    this.lists.set(name, list);
    return list;
  }

  async list(name: string): Promise<string[]> {
    return this.lists.get(name) ?? [];
  }
}

function unavailable(cause: unknown): never {
  throw new ServiceUnavailableException('Redis does not answer', { cause });
}
