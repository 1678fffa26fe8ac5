/** One line of what `doctor` reports. */
export interface Finding {
  readonly check:
    | 'connection'
    | 'version'
    | 'topology'
    | 'replication'
    | 'eviction'
    | 'permissions'
    | 'wake-ups'
    | 'failover'
    | 'instances';
  /** With a `warn`, locks work but something is weaker. */
  readonly status: 'ok' | 'warn' | 'fail';
  readonly text: string;
  readonly fix?: string;
  /** It is no fault of the set-up, and may pass by itself. */
  readonly passing?: boolean;
}
