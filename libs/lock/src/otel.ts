import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import {
  type BatchObservableResult,
  type Counter,
  type Histogram,
  type Meter,
  type MeterProvider,
  metrics,
  type ObservableResult,
  SpanStatusCode,
  trace,
  type TracerProvider,
} from '@opentelemetry/api';
import type { Census, LockEvent, QuietEvent } from './core/events.js';

/** Where spans and metrics go; by default to the global providers. */
export interface LockInstrumentationOptions {
  tracerProvider?: TracerProvider;
  meterProvider?: MeterProvider;
}

const NAME = 'nestjs-locked';
const BUCKETS = { explicitBucketBoundaries: [0.001, 0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 60] };

/**
 * Records a span for each wait and each hold, and the metrics of locks, rate limits and jobs.
 * Call it after the OpenTelemetry SDK has started. Gives the function that stops it.
 */
export function instrumentLocks(options: LockInstrumentationOptions = {}): () => void {
  const tracer = (options.tracerProvider ?? trace).getTracer(NAME);
  const meter = (options.meterProvider ?? metrics).getMeter(NAME);
  const counter = (name: string, description: string, unit?: string): Counter =>
    meter.createCounter(name, { description, unit });
  const seconds = (name: string, description: string): Histogram =>
    meter.createHistogram(name, { description, unit: 's', advice: BUCKETS });

  const durations = {
    wait: seconds('lock.wait.duration', 'Time spent waiting for a lock'),
    hold: seconds('lock.hold.duration', 'Time for which a lock was held'),
  };
  const turns = seconds('lock.pace.wait.duration', 'Time that a paced call waited for its turn');
  const losses = counter('lock.lost', 'Locks lost before their work ended');
  const idempotent = counter('lock.idempotent', 'Idempotent calls, by run or replay');
  const skips = counter('lock.job.skipped', 'Runs of jobs that were skipped');
  const refusals = counter('lock.rate_limited', 'Calls that a rate limit refused');
  const used = counter('lock.rate.used', 'How much of their limits calls have used');
  const blocks = counter('lock.rate.blocks', 'Blocks and pauses that have begun');
  const quiet = counter(
    'lock.quiet.time',
    'Time for which a primary granted nothing, after it started or lost data',
    's',
  );
  // A counter that first appears as 1 shows no increase, so an alert would miss the first one.
  quiet.add(0);

  const successes = new Map<string, number>();
  const lastSuccess = meter.createObservableGauge('lock.job.last_success', {
    unit: 's',
    description: 'When a run of the job last succeeded here, since 1970',
  });
  const observeSuccesses = (result: ObservableResult): void =>
    successes.forEach((time, label) => result.observe(time, { 'lock.label': label }));
  lastSuccess.addCallback(observeSuccesses);
  const claims = countClaims(meter);

  function record(phase: 'wait' | 'hold', outcome: string, event: LockEvent): void {
    const { key, label, waited, held, error } = event;
    const spent = (phase === 'wait' ? waited : held) ?? 0;
    // The key goes on the span only: as a label it would make a series for every order.
    const attributes = { 'lock.label': label, 'lock.outcome': outcome };
    durations[phase].record(spent / 1000, attributes);
    const end = Date.now();
    const span = tracer.startSpan(`lock.${phase}`, {
      startTime: end - spent,
      attributes: { ...attributes, 'lock.key': key },
    });
    if (error) span.setStatus({ code: SpanStatusCode.ERROR, message: error.message });
    span.end(end);
  }

  const onCalls: Record<string, (event: LockEvent) => void> = {
    granted: (event) => {
      record('wait', 'granted', event);
      losses.add(0, { 'lock.label': event.label });
    },
    busy: (event) => record('wait', 'busy', event),
    unavailable: (event) => record('wait', 'unavailable', event),
    released: (event) => record('hold', event.error ? 'lost' : 'released', event),
    idempotent: ({ label, outcome }) => idempotent.add(1, { 'lock.label': label, 'lock.outcome': outcome }),
    lost: ({ label }) => losses.add(1, { 'lock.label': label }),
    skipped: ({ label, reason }) => skips.add(1, { 'lock.label': label, 'lock.reason': reason }),
    succeeded: ({ label }) => successes.set(label, Date.now() / 1000),
    limited: ({ label }) => refusals.add(1, { 'lock.label': label }),
    counted: ({ label, limit, cost = 0 }) =>
      used.add(cost, { 'lock.label': label, ...(limit && { 'lock.limit': limit }) }),
    blocked: ({ label }) => blocks.add(1, { 'lock.label': label }),
    paced: ({ label, waited = 0, error }) =>
      turns.record(waited / 1000, { 'lock.label': label, 'lock.outcome': error ? 'gave up' : 'granted' }),
  };
  const listeners = Object.entries({
    ...onCalls,
    quiet: ({ lasted }: QuietEvent) => quiet.add(lasted / 1000),
    census: claims.include,
  }) as [string, (event: unknown) => void][];
  for (const [name, listener] of listeners) subscribe(`${NAME}:${name}`, listener);
  return () => {
    for (const [name, listener] of listeners) unsubscribe(`${NAME}:${name}`, listener);
    lastSuccess.removeCallback(observeSuccesses);
    claims.stop();
  };
}

/** Counts holders and waiters whenever metrics are collected, so that no way for a call to end can be missed. */
function countClaims(meter: Meter): { include(census: Census): void; stop(): void } {
  const gauges = {
    holders: meter.createObservableGauge('lock.holders', { description: 'Locks that are held now' }),
    waiters: meter.createObservableGauge('lock.waiters', { description: 'Calls that wait for a lock now' }),
  };
  // Weak, so that an application which has closed can be collected.
  const instances = new Set<WeakRef<Census>>();
  const included = new WeakSet<Census>();
  // The SDK would go on reporting the last value of a label that is left out.
  const labels = new Set<string>();

  function observe(result: BatchObservableResult): void {
    for (const instance of instances) if (!instance.deref()) instances.delete(instance);
    const all = [...instances].map((instance) => instance.deref()!());
    for (const role of ['holders', 'waiters'] as const) {
      const counts = new Map<string, number>();
      for (const label of all.flatMap((claims) => claims[role])) {
        labels.add(label);
        counts.set(label, (counts.get(label) ?? 0) + 1);
      }
      for (const label of labels)
        result.observe(gauges[role], counts.get(label) ?? 0, { 'lock.label': label });
    }
  }

  meter.addBatchObservableCallback(observe, Object.values(gauges));
  return {
    include(census) {
      if (!included.has(census)) instances.add(new WeakRef(census));
      included.add(census);
    },
    stop: () => meter.removeBatchObservableCallback(observe, Object.values(gauges)),
  };
}
