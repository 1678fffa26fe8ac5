import { Alarm, now } from './time/clock.js';

const MINUTE = 60_000;
const LINES_A_MINUTE = 100;

export interface LogSink {
  log(message: string): void;
  warn(message: string): void;
  error(message: string): void;
}

/** Escapes whatever a terminal or a log reader could take for a command or a new line. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) =>
    found.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`),
  );
}

export function describe(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  // A refused connection to a name with several addresses has no message of its own.
  const message = error instanceof AggregateError ? describe(error.errors[0]) : error.message;
  return error.cause === undefined ? message : `${message}: ${describe(error.cause)}`;
}

/** What one topic has had since its minute began. */
interface Minute {
  readonly end: number;
  readonly written: Set<string>;
  omitted?: { level: keyof LogSink; message: string; count: number; alarm: Alarm };
}

/**
 * On each topic, writes up to a hundred different lines a minute. Repeats and the rest are counted,
 * and the count is written when the minute ends. Topics never contain a user's key.
 */
export class Log {
  private readonly minutes = new Map<string, Minute>();

  constructor(private readonly sink: LogSink) {}

  write(level: keyof LogSink, topic: string, message: string): void {
    const minute = this.minuteOf(topic);
    const { end, written, omitted } = minute;
    if (written.size < LINES_A_MINUTE && !written.has(message)) {
      written.add(message);
      this.always(level, message);
    } else if (omitted) omitted.count++;
    else {
      const alarm = new Alarm(() => this.endMinute(topic), false).at(end);
      minute.omitted = { level, message, count: 1, alarm };
    }
  }

  /** For a change of state, since leaving one out would leave the log saying the opposite. */
  always(level: keyof LogSink, message: string): void {
    this.sink[level](printable(message));
  }

  /** Writes the counts that are still owed. */
  flush(): void {
    for (const topic of this.minutes.keys()) this.endMinute(topic);
  }

  private minuteOf(topic: string): Minute {
    const current = this.minutes.get(topic);
    if (current && now() < current.end) return current;
    this.endMinute(topic);
    const minute = { end: now() + MINUTE, written: new Set<string>() };
    this.minutes.set(topic, minute);
    return minute;
  }

  private endMinute(topic: string): void {
    const omitted = this.minutes.get(topic)?.omitted;
    this.minutes.delete(topic);
    if (!omitted) return;
    const { level, message, count, alarm } = omitted;
    alarm.clear();
    this.always(level, `Left out ${count} more in the last minute, such as: ${message}`);
  }
}
