import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { Injectable } from '@nestjs/common';
import { context, metrics, SpanStatusCode, trace } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { Locked, LockEvent, LockService } from 'nestjs-locked';
import { instrumentLocks } from 'nestjs-locked/otel';
import { afterTest, eventually, failureOf, gate, startContext, useRedis } from '../nest/harness';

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
      'lock.lost Orders.lose': 1,
    });
    const { min, max } = found['lock.wait.duration Orders.pay granted'];
    expect(min).toBeGreaterThan(0);
    expect(max).toBeLessThan(seconds);
  });
});
