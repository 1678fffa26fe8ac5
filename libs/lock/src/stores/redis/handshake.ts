import { randomUUID } from 'node:crypto';
import { now } from '../../core/timed.js';
import { type Connection, isReplyError } from './connection.js';
import { type Context, SetupError } from './context.js';
import { type Greeting, HELLO, type History, type Welcome } from './scripts/hello.js';
import { script } from './scripts/script.js';

/** What a client remembers from one server of a key range to the next. */
export interface Memory {
  /** It has been welcomed before. */
  returning: boolean;
  longest: number;
  /** How long a deposed primary can go on granting after its successor is promoted. */
  readonly overlap: number;
}

/** Says what is wrong if `error` means that the configuration is. */
export function setupError(error: Error): SetupError | undefined {
  if (error instanceof SetupError) return error;
  if (!isReplyError(error)) return undefined;
  const explain = (what: string): SetupError => new SetupError(`nestjs-locked: ${what} (${error.message})`);
  if (/^(WRONGPASS|NOAUTH)|invalid password/i.test(error.message)) {
    return explain('Redis refused the connection: the user name or password is wrong or missing');
  }
  if (/^NOPERM|can't run this command|ACL failure/.test(error.message)) {
    return explain('the Redis user lacks a permission that locks need');
  }
  if (/Error compiling script/.test(error.message))
    return explain('locks need Redis 7.0 or later, or Valkey');
  if (/DB index|SELECT is not allowed/.test(error.message)) return explain('Redis has no such database');
  return undefined;
}

/** Greets one server, again and again, and keeps what it said last. */
export class Handshake {
  welcome: Welcome | undefined;
  /** The server's clock minus ours, rounded up by the request's travel time. */
  offset = 0;
  private blind = false;
  private swept = false;

  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
    private readonly memory: Memory,
  ) {}

  async greet(key: string | undefined): Promise<Welcome> {
    const greeting: Greeting = {
      history: this.welcome?.history,
      returning: this.memory.returning,
      longest: this.context.host.longestLease(),
      heardLongest: this.memory.longest,
      overlap: this.memory.overlap,
      first: !this.swept,
      keptOut: this.connection.failures > 0,
    };
    const keys = key === undefined ? [] : [key];
    if (this.blind) Object.assign(greeting, await this.canary(key));
    const sentAt = now();
    const reply = (await this.run([keys.length, ...keys, JSON.stringify(greeting)])) as string;
    if (reply === 'again') return this.greet(key);
    if (reply === 'blind') {
      this.blind = true;
      const weaker =
        'The Redis user may not run INFO. Locks work, but the eviction policy cannot be checked, ' +
        'a failover that keeps connections open can be missed, and SCRIPT FLUSH counts as a restart';
      this.context.host.log.write('warn', 'info', weaker);
      return this.greet(key);
    }
    const welcome = (this.welcome = JSON.parse(reply) as Welcome);
    this.offset = welcome.now - sentAt;
    this.swept ||= welcome.history.quietUntil === 0;
    this.memory.returning = true;
    this.memory.longest = welcome.longest;
    return welcome;
  }

  private async run(args: (string | number)[]): Promise<unknown> {
    try {
      return await this.connection.call('evalsha', [HELLO.sha, ...args]);
    } catch (error) {
      if (!(error as Error).message.startsWith('NOSCRIPT')) throw error;
      return this.connection.call('eval', [HELLO.text, ...args]);
    }
  }

  /** Scripts are neither saved nor replicated, so one that is still cached shows the same server still running. */
  private async canary(key: string | undefined): Promise<Pick<Greeting, 'canary' | 'seen'>> {
    const text = (run: string): string => `return '${run.replace(/\W/g, '')}'`;
    const stored = key && ((await this.connection.call('hget', [key, 'canary1'])) as string | null);
    const shared = stored ? (JSON.parse(stored) as { history: History }).history : undefined;
    for (const history of [shared, this.welcome?.history]) {
      if (!history) continue;
      const [cached] = (await this.connection.call('script', [
        'exists',
        script(text(history.run)).sha,
      ])) as number[];
      if (cached) return { canary: history.run, seen: shared?.run };
    }
    const run = randomUUID();
    await this.connection.call('script', ['load', text(run)]);
    return { canary: run, seen: shared?.run };
  }
}
