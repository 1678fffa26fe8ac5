import { Command, Redis, type RedisOptions } from 'ioredis';
import { Alarm, now, Timed } from '../../core/timed.js';

/** A connection that owes an answer and says nothing for this long is given up. */
const SILENCE = 1500;
const CONNECT_LIMIT = 3000;
const RETRY_MAX = 250;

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
const RESP2 = { protocol: 2 };
const UTF8 = { replyEncoding: 'utf8' } as const;

export interface ConnectionEvents {
  up(client: Redis): void;
  down?(cause: Error): void;
}

export function isReplyError(error: unknown): boolean {
  return (error as Error).name === 'ReplyError';
}

/** Keeps only the words: ioredis attaches the failed command, which can be AUTH with its password. */
function sanitized(error: Error): Error {
  if (!isReplyError(error)) return error;
  return Object.assign(new Error(error.message.replace(/,? with args beginning with.*/s, '')), {
    name: error.name,
  });
}

/** One connection of our own to one address, made again whenever it breaks or falls silent. */
export class Connection extends Timed {
  /** Set while it is up. */
  client: Redis | undefined;
  cause: Error = new Error('not connected yet');
  /** Breaks since the server last did useful work. */
  failures = 0;
  private opening: Redis | undefined;
  private owed = 0;
  private heardAt = 0;
  private closed = false;
  private readonly retry = new Alarm(() => this.connect());

  constructor(
    private readonly options: RedisOptions,
    private readonly events: ConnectionEvents,
  ) {
    super();
    this.connect();
  }

  /** The earliest time at which silence could end the connection, were a command sent now. */
  get patientUntil(): number {
    return (this.owed > 0 ? this.heardAt : now()) + SILENCE;
  }

  /** Rejects when the connection breaks, so every call ends. */
  call(command: string, args: (string | number)[]): Promise<unknown> {
    return new Promise((resolve, reject) => this.send(command, args, resolve, reject));
  }

  send(
    command: string,
    args: (string | number)[],
    resolve: (reply: unknown) => void,
    reject: (error: Error) => void,
  ): void {
    const client = this.client;
    if (!client) return reject(this.cause);
    if (this.owed++ === 0) {
      this.heardAt = now();
      this.wakeBy(this.heardAt + SILENCE);
    }
    // Set afterwards, since the constructor would flatten the arguments at more cost than all the rest.
    const request = new Command(command, [], UTF8);
    request.args = args.map(String);
    (client.sendCommand(request) as Promise<unknown>).then(
      (reply) => (this.heard(client) ? resolve(reply) : reject(this.cut())),
      (error: Error) => reject(this.heard(client) ? sanitized(error) : this.cut()),
    );
  }

  wake(): void {
    if (this.opening) return this.drop(new Error('Redis did not accept the connection in time'));
    // After a stall in this process the answer may be waiting in the socket, so let Node read first.
    setImmediate(() => {
      if (this.owed === 0) return;
      if (now() - this.heardAt < SILENCE) this.wakeAt(this.heardAt + SILENCE);
      else this.drop(new Error('Redis stopped answering'));
    });
  }

  /** The server did useful work, so the next break is worth a prompt retry. */
  proved(): void {
    this.failures = 0;
  }

  drop(cause: Error): void {
    const client = this.client ?? this.opening;
    if (!client) return;
    this.client = this.opening = undefined;
    this.cause = sanitized(cause);
    this.owed = 0;
    this.sleep();
    client.disconnect();
    client.stream?.destroy();
    if (this.closed) return;
    this.retry.in(Math.min(10 * 2 ** this.failures++, RETRY_MAX));
    this.events.down?.(this.cause);
  }

  close(): void {
    this.closed = true;
    this.retry.sleep();
    this.drop(new Error('the connection to Redis was closed'));
  }

  /** Never a reply error, even if one caused the break: this command may have run. */
  private cut(): Error {
    return new Error(this.cause.message);
  }

  private heard(client: Redis): boolean {
    if (client !== this.client) return false;
    this.owed--;
    this.heardAt = now();
    return true;
  }

  private connect(): void {
    const client = (this.opening = new Redis({ ...this.options, ...PLAIN, ...RESP2 }));
    const fail = (cause: Error): void => {
      if (client === (this.client ?? this.opening)) this.drop(cause);
    };
    client.on('error', fail).on('close', () => fail(new Error('Redis closed the connection')));
    this.wakeAt(now() + CONNECT_LIMIT);
    client.connect().then(() => {
      if (client !== this.opening) return;
      this.opening = undefined;
      this.client = client;
      this.sleep();
      this.events.up(client);
    }, fail);
  }
}
