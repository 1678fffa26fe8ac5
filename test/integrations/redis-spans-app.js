// A process with a real tracer, which must be set up before ioredis is loaded. It prints all that the tracer exported.
const [tracer, url] = process.argv.slice(2);

/** Each gives a way to run work in a span, and one to take what has been exported since the last time. */
const tracers = {
  sentry() {
    const Sentry = require('@sentry/nestjs');
    const sent = [];
    const send = async (envelope) => {
      const items = envelope[1].filter(([{ type }]) => ['span', 'transaction', 'event'].includes(type));
      sent.push(...items);
      return {};
    };
    Sentry.init({
      dsn: 'http://key@127.0.0.1/1',
      tracesSampleRate: 1,
      transport: () => ({ send, flush: async () => true }),
    });
    return {
      inSpan: (work) => Sentry.startSpan({ name: 'request' }, work),
      take: () => Sentry.flush().then(() => sent.splice(0)),
    };
  },
  opentelemetry() {
    const { IORedisInstrumentation } = require('@opentelemetry/instrumentation-ioredis');
    const {
      InMemorySpanExporter,
      NodeTracerProvider,
      SimpleSpanProcessor,
    } = require('@opentelemetry/sdk-trace-node');
    const exporter = new InMemorySpanExporter();
    const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
    provider.register();
    new IORedisInstrumentation({ requireParentSpan: false }).setTracerProvider(provider);
    return {
      inSpan: (work) =>
        provider.getTracer('app').startActiveSpan('request', (span) => work().finally(() => span.end())),
      async take() {
        await provider.forceFlush();
        const spans = exporter.getFinishedSpans();
        exporter.reset();
        return spans.map(({ name, attributes, events, status }) => ({ name, attributes, events, status }));
      },
    };
  },
};

async function main() {
  const { inSpan, take } = tracers[tracer]();
  const { inspect } = require('node:util');
  const { Redis } = require('ioredis');
  const { LockService } = require('nestjs-locked');
  const { until } = require('../support/wait');
  const own = new Redis(url);
  const locks = new LockService({ redis: url, ttl: '2s', shutdownTimeout: 100 });
  await locks.start();

  const secret = 'card 4242 '.repeat(50);
  const bodies = await inSpan(async () => {
    await locks.idempotent('small', () => secret, { wait: '30s' });
    await locks.idempotent('large', () => secret.repeat(200));
    await locks.idempotent('small', () => 'again');
    return own.mget('lock:~locked:result:small', 'lock:~locked:result:large');
  });
  const busy = await take();

  // A connection of the test's own would make spans, so the heartbeats are counted by the parent.
  process.send('idle');
  await new Promise((resolve) => process.once('message', resolve));
  const idle = await take();

  // Redis refuses the save, with an error to which ioredis attaches the command.
  let error;
  const refuse = () => own.acl('SETUSER', 'default', '-evalsha', '-eval').then(() => secret);
  void inSpan(() => locks.idempotent('refused', refuse).catch((thrown) => (error = thrown)));
  await until(() => error, 'the call to fail');
  const failing = [await take(), inspect(error, { depth: null, maxStringLength: null })];

  const samples = bodies.map((stored) => stored.slice(-200, -150));
  process.send({ samples, busy: JSON.stringify(busy), idle, failing: JSON.stringify(failing) }, () =>
    process.exit(),
  );
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
