// The one place that depends on more of ioredis than its documented use.
import { type Cluster, type ClusterNode, Command, Redis, type RedisOptions } from 'ioredis';

/** ioredis must neither queue nor resend: a command that runs late could take a lock for nobody. */
const PLAIN: RedisOptions = {
  lazyConnect: true,
  retryStrategy: null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  autoResendUnfulfilledCommands: false,
  autoResubscribe: false,
  enableAutoPipelining: false,
  enableReadyCheck: false,
  maxRetriesPerRequest: 0,
  commandTimeout: undefined,
  socketTimeout: undefined,
  disconnectTimeout: 0,
  keyPrefix: '',
  stringNumbers: false,
  showFriendlyErrorStack: false,
  readOnly: false,
  monitor: false,
  sentinels: undefined,
};

/** ioredis 6 can speak RESP3, whose replies have other shapes. */
export const RESP2 = { protocol: 2, replyMapping: 'legacy' };
const UTF8 = { replyEncoding: 'utf8' } as const;

export type Argument = string | number;

/** A client that makes one connection, when told to, and never another. */
export function plainClient(options: RedisOptions): Redis {
  return new Redis({ ...options, ...PLAIN, ...RESP2 });
}

/**
 * Writes a command and awaits its reply, as `sendCommand` does. That method is where Sentry and OpenTelemetry listen:
 * they would copy every remembered result into a span, and make a trace of every heartbeat.
 */
export function send(client: Redis, name: string, args: Argument[]): Promise<unknown> {
  const { stream, status, commandQueue, options } = client;
  if (status !== 'ready' || !stream.writable) return Promise.reject(new Error('the connection is closed'));
  const command = new Command(name, [], UTF8);
  // Set afterwards, since the constructor would flatten the arguments at more cost than all the rest.
  command.args = args.map(String);
  stream.write(command.toWritable(stream));
  // A command outlives its reply until a full garbage collection, and must not keep a whole batch or a result that long.
  // ioredis counts the arguments only to see how many replies a SUBSCRIBE has, and ours has one.
  command.args = [];
  commandQueue.push({ command, stream, select: options.db ?? 0 });
  return command.promise;
}

/** Calls `listener` whenever bytes arrive, even if they complete no reply. */
export function onBytes(client: Redis, listener: () => void): void {
  client.stream.on('data', listener);
}

/** Whatever `sendAll` sends goes out in one write. */
export function inOneWrite(client: Redis, sendAll: () => void): void {
  client.stream.cork();
  sendAll();
  client.stream.uncork();
}

/** Closes at once, without waiting for a peer that may never answer. */
export function destroy(client: Redis): void {
  client.disconnect();
  client.stream?.destroy();
}

export function startupNodes(cluster: Cluster): ClusterNode[] {
  return (cluster as unknown as { startupNodes: ClusterNode[] }).startupNodes;
}

/** Redis answered, and the answer was an error. */
export function isReplyError(error: unknown): boolean {
  return (error as Error | undefined)?.name === 'ReplyError';
}

/** Keeps only the words: ioredis attaches the failed command, which can hold a password or a remembered result. */
export function withoutSecrets(error: Error): Error {
  if (!isReplyError(error)) return error;
  const words = error.message.replace(/,? with args beginning with.*/s, '');
  return Object.assign(new Error(words), { name: error.name });
}
