/** What `doctor` checks, in the order in which it reports. */
export const CHECKS = [
  'connection',
  'version',
  'topology',
  'replication',
  'eviction',
  'permissions',
  'wake-ups',
  'failover',
  'instances',
] as const;

/** One line of what `doctor` reports. */
export interface Finding {
  readonly check: (typeof CHECKS)[number];
  /** With a `warn`, locks work but something is weaker. */
  readonly status: 'ok' | 'warn' | 'fail';
  readonly text: string;
  readonly fix?: string;
  /** It is no fault of the set-up, and may pass by itself. */
  readonly passing?: boolean;
}

export function ok(check: Finding['check'], text: string): Finding {
  return { check, status: 'ok', text };
}

export function warn(check: Finding['check'], text: string, fix: string): Finding {
  return { check, status: 'warn', text, fix };
}

export function fail(check: Finding['check'], text: string, fix?: string): Finding {
  return { check, status: 'fail', text, fix };
}
