import { existsSync, readFileSync } from 'node:fs';
import { parse } from 'dotenv';

export const SETTINGS = Symbol('settings');

export interface Settings {
  port: number;
  host: string;
  redisUrl?: string;
  /** This instance's name, on the page and in answers. */
  instance: string;
  /** The other instance, which serves half of the requests in a race or a burst. */
  peerUrl?: string;
}

/** Reads the environment, then `.env` in the working folder. An empty value counts as unset. */
export function readSettings(): Settings {
  const file = existsSync('.env') ? parse(readFileSync('.env')) : {};
  const read = (name: string): string | undefined =>
    process.env[name]?.trim() || file[name]?.trim() || undefined;
  return {
    port: port(read('PORT') ?? '3000'),
    host: read('HOST') ?? '127.0.0.1',
    redisUrl: url('REDIS_URL', read('REDIS_URL'), 'redis'),
    instance: read('INSTANCE') ?? 'A',
    peerUrl: url('PEER_URL', read('PEER_URL'), 'http'),
  };
}

function port(text: string): number {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= 65_535) return Number(text);
  throw new Error(`PORT must be a number from 1 to 65535, not ${JSON.stringify(text)}.`);
}

function url(name: string, text: string | undefined, scheme: string): string | undefined {
  if (text === undefined) return undefined;
  const parsed = URL.canParse(text) ? new URL(text) : undefined;
  if (parsed?.hostname && [`${scheme}:`, `${scheme}s:`].includes(parsed.protocol)) return parsed.href;
  // The value stays out of the message, since it may hold a password.
  throw new Error(`${name} must have the form ${scheme}://host:port or ${scheme}s://host:port.`);
}
