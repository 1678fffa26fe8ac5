import 'reflect-metadata';
import { INestApplication, ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { LockModule, LockService } from 'nestjs-locked';
import { Kind, TTL, World } from '../faults/harness';
import { startRoute, toModuleOptions } from './servers';

export * from '../faults/harness';
export { failureOf, gate, range, told } from '../contract/helpers';

/** One topology for each way of finding a server. */
export const TOPOLOGIES: Kind[] = ['single', 'sentinel', 'cluster', 'quorum'];
export const PLATFORMS = ['express', 'fastify'] as const;
type Platform = (typeof PLATFORMS)[number];

/** The library's own defaults, in place of the short lease that a `World` gives. */
export const DEFAULTS = { ttl: 10_000 };
/** A lease so long that only a release can free the lock within a test. */
export const ENDLESS = { ttl: '1h' };

/** A way of its own to the file's servers, for one client. */
export const ownRoute = async (world: World): Promise<any> =>
  world.own(await startRoute(await world.shared()));

/** Calls `each` for all entries at once, and gives what they gave under the same names. */
export async function forAll<T, R>(entries: Record<string, T>, each: (entry: T, name: string) => Promise<R>) {
  const results = Object.entries(entries).map(async ([name, entry]) => [name, await each(entry, name)]);
  return Object.fromEntries(await Promise.all(results)) as Record<string, R>;
}

/** `value` under each of the names of `entries`, to compare with the result of `forAll`. */
export const allAre = (entries: object, value: unknown) =>
  Object.fromEntries(Object.keys(entries).map((name) => [name, value]));

/**
 * One test on each HTTP platform, with no other beside it. The platforms load modules late, which jest refuses
 * from the moment at which a concurrent test has ended.
 */
export function onEachPlatform(name: string, body: (world: World, platform: Platform) => Promise<unknown>) {
  it.each(PLATFORMS)(`${name} (%s)`, async (platform) => {
    const world = new World('single');
    await body(world, platform).finally(() => world.end());
  });
}

interface AppSpec extends ModuleMetadata {
  platform?: Platform;
  lock?: object;
}

/** An application on the file's servers and a free port, closed with its `world`. */
export async function serve(world: World, { platform, lock, imports = [], ...rest }: AppSpec) {
  const { options, disconnect } = toModuleOptions((await world.shared()).lockOptions);
  const locking = LockModule.forRoot({ ttl: TTL, shutdownTimeout: 100, ...options, ...lock });
  const root = { module: class App {}, imports: [...imports, locking], ...rest };
  const adapter =
    platform === 'fastify'
      ? new (await import('@nestjs/platform-fastify')).FastifyAdapter()
      : new ExpressAdapter();
  const app: INestApplication = await NestFactory.create(root, adapter, {
    logger: false,
    abortOnError: false,
  });
  let closing: Promise<void>;
  const close = () => (closing ??= app.close());
  world.defer(() => close().finally(disconnect));
  await app.listen(0, '127.0.0.1');
  const locks = app.get(LockService);
  await world.granting(locks);
  return { app, locks, close, url: await app.getUrl() };
}
