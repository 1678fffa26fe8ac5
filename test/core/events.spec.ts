import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { Injectable } from '@nestjs/common';
import { context, metrics, SpanStatusCode, trace } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { Locked, LockEvent, LockService, RateLimited } from 'nestjs-locked';
import { instrumentLocks } from 'nestjs-locked/otel';
import { afterTest, eventually, failureOf, gate, startContext, useRedis } from '../nest/harness';
import { startRedis } from '../support/servers';

const redis = useRedis();

@Injectable()
class Orders {
  constructor(private readonly locks: LockService) {}
  @Locked('order:{0}', { wait: '30s' })
  async pay(_id: number, work?: Promise<void>) {
    await work;
  }
  @Locked('order:{0}', { wait: 0 })
  async tryPay(id: number) {
    return id;
  }
  @RateLimited('remind:{0}', { limit: 1, per: '1h' })
  async remind(id: number) {
    return id;
  }
  @Locked('order:{0}', { ttl: '1s' })
  async lose(id: number) {
    await this.locks.forceRelease(`order:${id}`);
    await eventually(() => expect(this.locks.current().signal.aborted).toBe(true));
  }
}

async function start() {
  const started = await startContext({ lock: redis.options, providers: [Orders] });
  return { ...started, orders: started.app.get(Orders) };
}

describe('the diagnostics channels', () => {
  function listen() {
    const events: (LockEvent & { name: string })[] = [];
    for (const name of ['waiting', 'granted', 'busy', 'unavailable', 'released', 'lost']) {
      const listener = (event: any) => events.push({ name, ...event });
      subscribe(`nestjs-locked:${name}`, listener);
      afterTest(() => unsubscribe(`nestjs-locked:${name}`, listener));
    }
    return events;
  }

  it('tell who was granted, who waited and who was refused', async () => {
    const events = listen();
    const { orders, reaches } = await start();
    const finish = gate();
    const calls = [orders.pay(7, finish)];
    await eventually(() => expect(events).toHaveLength(1));
    calls.push(orders.pay(7));
    await reaches('order:7', 1, 1);
    const [from, error, to] = [performance.now(), await failureOf(orders.tryPay(7)), performance.now()];
    finish.open();
    await Promise.all(calls);
    expect(events.map(({ name, key, label }) => `${name} ${key} ${label}`)).toEqual([
      'granted order:7 Orders.pay',
      'waiting order:7 Orders.pay',
      'busy order:7 Orders.tryPay',
      'released order:7 Orders.pay',
      'granted order:7 Orders.pay',
      'released order:7 Orders.pay',
    ]);
    const [first, , busy, released, second] = events;
    expect(busy.error).toBe(error);
    expect(released).toMatchObject({ id: first.id, token: first.token, error: undefined });
    expect(second.token).toBeGreaterThan(first.token);
    expect(Math.min(released.held, second.waited)).toBeGreaterThanOrEqual(to - from);
  });

  it('tell of a loss once, and of a store that is unavailable', async () => {
    const events = listen();
    const { orders, close } = await start();
    await failureOf(orders.lose(7));
    await close();
    await failureOf(orders.pay(8));
    expect(events).toMatchObject([
      { name: 'granted' },
      { name: 'lost', key: 'order:7', error: { code: 'LOCK_LOST' } },
      { name: 'released', error: { code: 'LOCK_LOST' } },
      { name: 'unavailable', key: 'order:8', error: { code: 'LOCK_UNAVAILABLE' } },
    ]);
  });
});

describe('instrumentLocks, with the OpenTelemetry SDK', () => {
  class Reader extends MetricReader {
    async onShutdown() {}
    async onForceFlush() {}
  }

  function instrument() {
    const [exporter, reader] = [new InMemorySpanExporter(), new Reader()];
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
    const stop = instrumentLocks();
    afterTest(() => [stop(), trace.disable(), metrics.disable(), context.disable()]);
    async function series() {
      const [{ metrics: all }] = (await reader.collect()).resourceMetrics.scopeMetrics;
      const rows = all.flatMap(({ descriptor, dataPoints }) =>
        dataPoints.map(({ attributes, value }: any) => [
          [descriptor.name, ...Object.values(attributes)].join(' '),
          value,
        ]),
      );
      return Object.fromEntries(rows);
    }
    return { stop, series, spans: () => exporter.getFinishedSpans() };
  }

  it('keeps the trace id with each claim that is made under a span', async () => {
    instrument();
    const { orders, reaches, locks } = await start();
    const finish = gate();
    const [traceId, traced] = trace
      .getTracer('test')
      .startActiveSpan('request', (span) => [span.spanContext().traceId, orders.pay(7, finish)] as const);
    const untraced = orders.pay(7);
    await reaches('order:7', 1, 1);
    const { holders, waiters } = await locks.inspect('order:7');
    expect([holders[0].meta, waiters[0].meta]).toEqual([{ traceId }, {}]);
    finish.open();
    await Promise.all([traced, untraced]);
  });

  it("puts each call's wait and hold under that call's own span, until it is stopped", async () => {
    const { stop, spans } = instrument();
    const { orders, reaches } = await start();
    const finish = gate();
    const inSpan = (name: string, work: () => Promise<unknown>) =>
      trace.getTracer('test').startActiveSpan(name, (span) => work().finally(() => span.end()));
    const calls = [inSpan('first', () => orders.pay(7, finish)), inSpan('second', () => orders.pay(7))];
    await reaches('order:7', 1, 1);
    await failureOf(inSpan('third', () => orders.tryPay(7)));
    finish.open();
    await Promise.all(calls);
    stop();
    await orders.pay(8);
    const names = new Map(spans().map((span) => [span.spanContext().spanId, span.name]));
    const ours = spans().filter(({ name }) => name.startsWith('lock.'));
    expect(
      ours.map((span) => [
        names.get(span.parentSpanContext?.spanId),
        span.name,
        span.attributes['lock.outcome'],
        span.status.code,
      ]),
    ).toEqual([
      ['first', 'lock.wait', 'granted', SpanStatusCode.UNSET],
      ['third', 'lock.wait', 'busy', SpanStatusCode.ERROR],
      ['first', 'lock.hold', 'released', SpanStatusCode.UNSET],
      ['second', 'lock.wait', 'granted', SpanStatusCode.UNSET],
      ['second', 'lock.hold', 'released', SpanStatusCode.UNSET],
    ]);
    expect(ours[0].attributes).toMatchObject({ 'lock.key': 'order:7', 'lock.label': 'Orders.pay' });
  });

  it('measures waits and holds in seconds, by method and never by key', async () => {
    const { series } = instrument();
    const { orders } = await start();
    const from = performance.now();
    await Promise.all(Array.from({ length: 20 }, (_, id) => orders.pay(id)));
    const seconds = (performance.now() - from) / 1000;
    await failureOf(orders.lose(1));
    const found = await series();
    expect(found).toEqual({
      'lock.wait.duration Orders.pay granted': expect.objectContaining({ count: 20 }),
      'lock.hold.duration Orders.pay released': expect.objectContaining({ count: 20 }),
      'lock.wait.duration Orders.lose granted': expect.objectContaining({ count: 1 }),
      'lock.hold.duration Orders.lose lost': expect.objectContaining({ count: 1 }),
      'lock.lost Orders.pay': 0,
      'lock.lost Orders.lose': 1,
      'lock.quiet.time': expect.any(Number),
    });
    const { min, max } = found['lock.wait.duration Orders.pay granted'];
    expect(min).toBeGreaterThan(0);
    expect(max).toBeLessThan(seconds);
  });

  it('counts holders and waiters now, however their calls end', async () => {
    const { series } = instrument();
    const { locks, reaches } = await start();
    const counts = async () => {
      const found = await series();
      return [found['lock.holders pay'], found['lock.waiters pay']];
    };
    const [finish, cancel] = [gate(), new AbortController()];
    const pay = (key: string, work: () => unknown, options = {}) =>
      locks.withLock(key, work, { label: 'pay', wait: Infinity, ...options }).catch((error) => error);
    const fail = () => finish.then(() => Promise.reject(new Error('declined')));
    const calls = [pay('a', fail), pay('a', fail), pay('b', fail)];
    const cancelled = pay('a', fail, { signal: cancel.signal });
    await reaches('a', 1, 2);
    await reaches('b', 1);
    expect(await counts()).toEqual([2, 2]);

    cancel.abort();
    await Promise.all([cancelled, pay('a', fail, { wait: 0 })]);
    expect(await counts()).toEqual([2, 1]);

    // Neither of these is ever released here.
    await locks.acquire('handed on', { label: 'pay', renew: false });
    const lost = await locks.acquire('lost', { label: 'pay' });
    expect(await counts()).toEqual([3, 1]);
    await locks.forceRelease(lost.key);
    await eventually(async () => expect(await counts()).toEqual([2, 1]));

    finish.open();
    await Promise.all(calls);
    expect(await counts()).toEqual([0, 0]);
  });

  it('does not go below zero for a hold that began before it', async () => {
    const { locks } = await start();
    const early = await locks.acquire('early');
    const { series } = instrument();
    await using late = await locks.acquire('late');
    expect(await series()).toMatchObject({ 'lock.holders acquire': 2 });
    await Promise.all([early.release(), late.release()]);
    expect(await series()).toMatchObject({ 'lock.holders acquire': 0 });
  });

  it("records a job's last success, and no run that failed or lost its lock", async () => {
    const { series } = instrument();
    const { locks } = await start();
    const run = (label: string, work: (lock) => unknown) =>
      locks.runOnce(`${label}:secret`, work, { per: '1d', label });
    const from = Date.now() / 1000;
    await run('digest', () => {});
    await failureOf(run('broken', () => Promise.reject(new Error('no paper'))));
    await failureOf(
      run('forced', async ({ key, signal }) => {
        await locks.forceRelease(key);
        await eventually(() => expect(signal.aborted).toBe(true));
      }),
    );
    const found = await series();
    const names = Object.keys(found);
    expect(names.filter((name) => name.includes('last_success'))).toEqual(['lock.job.last_success digest']);
    expect(found['lock.job.last_success digest']).toBeGreaterThanOrEqual(from);
    expect(found['lock.job.last_success digest']).toBeLessThanOrEqual(Date.now() / 1000);
    expect(names.join()).not.toContain('secret');
  });

  it('counts the refusals of a rate limit, by method and never by key', async () => {
    const { series } = instrument();
    const { orders } = await start();
    for (const id of [1, 1, 1, 2, 2, 3]) await orders.remind(id).catch(() => {});
    expect(Object.entries(await series()).filter(([name]) => name.includes('limited'))).toEqual([
      ['lock.rate_limited Orders.remind', 3],
    ]);
  });

  it('adds up the time spent in quiet periods', async () => {
    const { series } = instrument();
    const server = await startRedis();
    afterTest(() => server.stop());
    const { locks } = await startContext({ lock: { redis: server.url, wait: '30s' } });
    const quietTime = async () => (await locks.withLock('key', series))['lock.quiet.time'];
    expect(await quietTime()).toBe(2);

    const from = performance.now();
    await server.restart();
    const second = (await quietTime()) - 2;
    expect(second).toBeGreaterThanOrEqual(2);
    expect(second).toBeLessThan((performance.now() - from) / 1000);
  });
});
