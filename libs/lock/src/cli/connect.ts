import { Cluster } from 'ioredis';
import { LockService } from '../nest/lock.service.js';
import { fromUrl } from '../stores/redis/connection/target.js';
import type { LockModuleOptions } from '../nest/module-options.js';

export interface Place {
  urls: string[];
  prefix: string;
  /** The primary's name, where the URLs are Sentinels'. */
  sentinel?: string;
  /** The certificates to trust, which imply TLS. */
  ca?: Buffer;
}

export type Where = Pick<LockModuleOptions, 'redis' | 'quorum'>;

/** A service that only looks at locks and revokes them. */
export function connect(place: Place): Promise<LockService> {
  return reach(place, async (where) => {
    const locks = new LockService({ ...where, prefix: place.prefix, allowEviction: true, wait: 0 }, true);
    await locks.start();
    return locks;
  });
}

/** Starts on a server, on the Cluster that it is part of, on the primary that Sentinels name, or on a quorum. */
export async function reach<T>(
  { urls, sentinel, ca }: Place,
  start: (where: Where) => Promise<T>,
): Promise<T> {
  const all = urls.map((url) => ({ ...fromUrl('--url', url), ...(ca && { tls: { ca } }) }));
  const { host, port, username, password, tls } = all[0];
  if (sentinel) {
    const sentinels = all.map((each) => ({ host: each.host, port: each.port }));
    const secure = { sentinelTLS: tls, enableTLSForSentinelMode: Boolean(tls) };
    const login = { sentinelUsername: username, sentinelPassword: password };
    return start({ redis: { ...all[0], ...secure, ...login, sentinels, name: sentinel } });
  }
  if (all.length > 1) return start({ quorum: all });
  return start({ redis: all[0] }).catch((error: Error) => {
    if (!isPartOfCluster(error.message)) throw error;
    return start({
      redis: new Cluster([{ host, port }], { lazyConnect: true, redisOptions: { username, password, tls } }),
    });
  });
}

export function isPartOfCluster(words: string): boolean {
  return words.includes('is part of a Redis Cluster');
}
