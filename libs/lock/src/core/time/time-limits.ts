// The time limits of calls, leases and connections, in milliseconds, with what each follows from.

// A call

/** How long past its `wait` a call gives Redis to answer. */
export const GRACE = 1200;
/** A timer that is later than this shows that the process was blocked, which is not Redis's fault. */
export const BLOCKED_AFTER = 100;
/** What a call that was blocked gets, once, to read the answers that are already in its sockets. */
export const CATCH_UP = 250;
/** The default `wait`. Trouble that is shorter goes unnoticed, so it also bounds whatever has no `wait`. */
export const DEFAULT_WAIT = 5000;
/** The pause before trying again after a failure, at first and once the failure has lasted. */
export const RETRY_SOON = 25;
export const RETRY_LATER = 250;
/** How long a stream that work has returned keeps the lock for its first subscriber. */
export const SUBSCRIBER_WAIT = 100;

/** A request that reaches Redis after this does nothing, since its caller has gone or could not use the grant. */
export function requestExpiry(sentAt: number, callEnd: number, ttl = Infinity): number {
  return Math.min(callEnd, sentAt + Math.min(Math.max(ttl / 2, GRACE), DEFAULT_WAIT));
}

// A waiter

/** The longest lease given by hand-over, and the longest that a silent waiter keeps its place. */
export const HANDOVER_MAX = 10_000;
/** How often a waiter asks when it knows that nothing will wake it. */
export const POLL = 50;
/** How often it asks otherwise, since wake-ups can stop without a sign. */
export const RECHECK = 200;

/** Three times within the span for which the store keeps a silent waiter. */
export function keepAliveInterval(ttl: number): number {
  return Math.min(ttl, HANDOVER_MAX) / 3;
}

/** A process that waits on very many keys checks each less often, to stay within 500 checks a second. */
export function recheckInterval(keys: number): number {
  return Math.max(RECHECK, keys * 2);
}

/** A grant with under half of its lease left may pass to someone else before it can be renewed. */
export function isFresh(age: number, span: number): boolean {
  return age < span / 2;
}

// A holder

/** No quiet period waits longer for a holder, so one that is out of touch for this long is told. */
export const OUT_OF_TOUCH = 30_000;
export const LONG_HOLD = 60_000;

/** The part of a lease that is safe to use. The rest allows for a late timer and for clock drift. */
export function usable(span: number): number {
  return span - Math.min(span / 10, 200) - span / 1000;
}

/** After a third of the lease, on a grid, so that leases of about the same age renew in one batch. */
export function renewalTime(confirmedAt: number, end: number, ttl: number): number {
  const span = Math.min(end - confirmedAt, ttl);
  const due = Math.min(end - (span * 2) / 3, confirmedAt + OUT_OF_TOUCH / 3);
  return due - (due % (Math.min(span, OUT_OF_TOUCH) / 100));
}

// The recipes

/** How long a rate limit that may let calls through waits for Redis, once an outage is known. */
export const OUTAGE_TRY = 100;
/** A run that overshoots its period by less than this delays the next one rather than cancelling it. */
export const OVERRUN_MAX = DEFAULT_WAIT;
/** How often a call that waits for a job's lock looks whether another has taken the turn. */
export const TURN_CHECK = 100;
/** How long past its next tick a scheduled job's last run can be seen, so that a missed one is noticed. */
export const RUN_KEPT = 7 * 86_400_000;
/** A queue's job that cannot have its lock is put off by up to this much for each time so far, and at most by that. */
export const REQUEUE_STEP = 250;
export const REQUEUE_MAX = 2000;
/** How long a result's body may be sent again after its first save, which is long enough for a failover. */
export const RESAVE_FOR = 120_000;

// A connection

/** After this much silence a second connection is opened, early enough for a call with no `wait` to use it. */
export const SECOND_CONNECTION_AFTER = GRACE / 4;
/** While no connection answers, a new one is tried this often. */
export const REDIAL = 500;
/** Silence that outlasts a call with no `wait` is reported as a problem. */
export const SILENCE = GRACE + SECOND_CONNECTION_AFTER;
/** How long an operation waits for a server that is not ready, before its caller is told why. */
export const UNREADY_WAIT = GRACE / 3;
/** How long a replica gets to acknowledge a write. */
export const REPLICA_WAIT = 500;

// Recovery

/** An instance that has sent no heartbeat for this long may be about to be pruned from the roster. */
export const HEARTBEAT_GOOD_FOR = 10_000;
/** No server is demoted, emptied and promoted again in less, so its replication id is read no more often. */
export const REPLID_GOOD_FOR = 10;
/** How often an instance sends each server a heartbeat, and how often during a quiet period. */
export const HEARTBEAT_EVERY = 1000;
export const HEARTBEAT_WHILE_QUIET = 100;
/** The time for a holder to notice a silent server at its next heartbeat, reconnect, and put its lease back. */
export const QUIET_MIN = 2000;
/** How often the witnesses of a Sentinel group or Cluster are asked who the primary is. */
export const WITNESS_EVERY = 500;
/** How long their word is good for. */
export const TRUST = 3 * WITNESS_EVERY;
/** How long a deposed primary can go on being believed: that trust, and a second for the news to spread. */
export const OVERLAP = TRUST + 1000;
/** How long after a primary has lost a replica its address may still move. Sentinel waits 30 s by default. */
export const FAILOVER_MAX = 120_000;
