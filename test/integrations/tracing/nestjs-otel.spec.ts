import { Controller, Get, Injectable } from '@nestjs/common';
import { trace } from '@opentelemetry/api';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { Idempotent, Locked, RateLimited } from 'nestjs-locked';
import { Span } from 'nestjs-otel';
import { startApp, useRedis } from '../../nest/harness';
import { placements, stack } from '../decorators/packages';

const redis = useRedis();
const exporter = new InMemorySpanExporter();
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
beforeAll(() => provider.register());
afterEach(() => exporter.reset());
afterAll(() => provider.shutdown());

/** Stands for a traced query. */
const query = () => trace.getTracer('db').startSpan('query').end();

/** Each span, in the order in which they ended, after the name of its parent. */
function spans(): string[] {
  const all = exporter.getFinishedSpans();
  const nameOf = (id?: string) => all.find((span) => span.spanContext().spanId === id)?.name ?? 'root';
  return all.map((span) => `${nameOf(span.parentSpanContext?.spanId)} > ${span.name}`);
}

describe.each([
  ['@Locked', (key: string) => Locked(key)],
  ['@Idempotent', (key: string) => Idempotent(key)],
  ['@RateLimited', (key: string) => RateLimited(key, { limit: 1, per: '1h' })],
])('beside %s', (_, ours) => {
  it.each(placements({ '@Span': () => Span() }))('$name spans the work', async ({ around }) => {
    @Injectable()
    class Stock {
      @stack(...around(ours('stock')))
      async take() {
        query();
      }
    }
    @Controller()
    class Shop {
      constructor(private readonly stock: Stock) {}
      @Get()
      @stack(...around(ours('shop')))
      async buy() {
        await this.stock.take();
      }
    }
    const { http } = await startApp({ lock: redis.options, controllers: [Shop], providers: [Stock] });
    await http.get('/').expect(200);
    expect(spans()).toEqual(['Stock.take > query', 'Shop.buy > Stock.take', 'root > Shop.buy']);
  });
});

it('@Span above ours records a refusal', async () => {
  @Controller()
  class Shop {
    @Get()
    @Span()
    @Locked('shop:{header.x-shop}', { wait: 0 })
    async buy() {
      query();
    }
  }
  const { http, locks } = await startApp({ lock: redis.options, controllers: [Shop] });
  await locks.acquire('shop:busy', { renew: false });
  await http.get('/').set('X-Shop', 'free').expect(200);
  await http.get('/').set('X-Shop', 'busy').expect(409);
  expect(spans()).toEqual(['Shop.buy > query', 'root > Shop.buy', 'root > Shop.buy']);
  expect(exporter.getFinishedSpans().at(-1).status.message).toBe('Failed to acquire lock');
});
