import { type Cluster, Redis, type RedisOptions } from 'ioredis';
import { ClusterTopology } from '../topology/cluster.js';
import type { Endpoint } from './connection.js';
import { RESP2, startupNodes } from './ioredis.js';
import type { Context } from '../batching/operation.js';
import { SentinelTopology } from '../topology/sentinel.js';
import { Standalone, type Topology } from '../topology/topology.js';

/** Where Redis is: a URL, ioredis options, or a client whose settings are copied and which is itself left alone. */
export type RedisTarget = string | RedisOptions | Redis | Cluster;

export interface Target {
  readonly keyPrefix: string;
  connect(context: Context): Topology;
}

/** Never shows the value, which may hold a password. */
function invalid(name: string, why: string): TypeError {
  return new TypeError(`nestjs-locked: \`${name}\` ${why}`);
}

/** ioredis's own reading of a URL or options, with its defaults filled in. */
function optionsOf(source: string | RedisOptions, base: RedisOptions = {}): RedisOptions {
  const lazy = { ...base, ...RESP2, lazyConnect: true };
  return (
    typeof source === 'string'
      ? new Redis(source, lazy)
      : new Redis({ ...lazy, ...source, ...RESP2, lazyConnect: true })
  ).options;
}

export function fromUrl(name: string, text: string): RedisOptions {
  const url = text.trim().replace(/^rediss?:/i, (scheme) => scheme.toLowerCase());
  const complete = url.startsWith('/') || url.includes('://') ? url : `redis://${url}`;
  if (!url.startsWith('/') && !(/^rediss?:\/\/\S+$/.test(complete) && URL.canParse(complete))) {
    throw invalid(
      name,
      'is not a URL like redis://user:password@host:6379; percent-encode any symbols in the password',
    );
  }
  return optionsOf(complete);
}

function fromCluster(cluster: Cluster, credentials: Endpoint['credentials']): Target {
  const { redisOptions = {}, natMap, keyPrefix } = cluster.options;
  const seeds = startupNodes(cluster).map((node) => ({
    ...optionsOf(typeof node === 'number' ? { port: node } : node, redisOptions),
    credentials,
  }));
  return {
    keyPrefix: String(keyPrefix ?? redisOptions.keyPrefix ?? ''),
    connect: (context) =>
      new ClusterTopology(context, { seeds, options: { ...redisOptions, credentials }, natMap }),
  };
}

export function resolveTarget(
  name: string,
  target: RedisTarget,
  credentials?: Endpoint['credentials'],
): Target {
  if (
    typeof target !== 'string' &&
    (typeof target !== 'object' || target === null || Array.isArray(target) || 'then' in target)
  ) {
    throw invalid(name, 'must be a URL, ioredis options, or an ioredis `Redis` or `Cluster`');
  }
  let options: RedisOptions;
  if (typeof target === 'string') options = fromUrl(name, target);
  else if ('isCluster' in target) {
    if (target.isCluster) return fromCluster(target as Cluster, credentials);
    options = (target as Redis).options;
  } else if ('url' in target || 'duplicate' in target) {
    // ioredis would ignore these and connect to localhost.
    throw invalid(
      name,
      "takes the URL itself, ioredis options or an ioredis client; not `{ url }` or another library's client",
    );
  } else options = optionsOf(target);

  if (!options.path && !(options.port! > 0 && options.port! < 65536))
    throw invalid(name, 'has a `port` that is not from 1 to 65535');
  if (options.sentinels && !(options.name && options.sentinels.length > 0)) {
    throw invalid(name, 'needs at least one address in `sentinels`, and the `name` of the primary');
  }
  return {
    keyPrefix: String(options.keyPrefix ?? ''),
    connect: (context) =>
      new (options.sentinels ? SentinelTopology : Standalone)(context, { ...options, credentials }),
  };
}
