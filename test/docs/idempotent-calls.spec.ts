// Runs the recipes of docs/idempotent-calls.md as they stand on the page.
import { unsubscribe, subscribe } from 'node:diagnostics_channel';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { compileFunction } from 'node:vm';
import * as Sentry from '@sentry/nestjs';
import ts from 'typescript';
import { afterTest, eventually, failureOf, startApp, startContext } from '../nest/harness';
import { blocksOf, root } from './examples';

const blocks = blocksOf(readFileSync(join(root, 'docs/idempotent-calls.md'), 'utf8'), 'ts');

/** Runs the block that has `text` in it, and gives its exports. */
function run(text: string, surroundings: object) {
  const options = {
    module: ts.ModuleKind.CommonJS,
    target: ts.ScriptTarget.ES2022,
    experimentalDecorators: true,
  };
  const compiled = ts.transpile(
    blocks.find((code) => code.includes(text)),
    options,
  );
  const scope = { exports: {} as any, require: jest.requireActual, ...surroundings };
  compileFunction(compiled, Object.keys(scope))(...Object.values(scope));
  return scope.exports;
}

it('the API declines a card once, and runs each request that has no key', async () => {
  const charge = jest.fn(async () => false);
  const { http } = await startApp({
    controllers: [run('ChargesController', { charge }).ChargesController],
    setup: (app) =>
      app.use((request, _, next) => {
        request.merchant = { id: 'ann' };
        next();
      }),
  });
  for (const headers of [{ 'Idempotency-Key': 'k' }, { 'Idempotency-Key': 'k' }, {}, {}])
    await http
      .post('/charges')
      .set(headers)
      .send({ cents: 5 })
      .expect(402, /declined/);
  expect(charge).toHaveBeenCalledTimes(3);
});

it("one user's results are erased, and nobody else's", async () => {
  const { locks } = await startContext();
  const keys = Array.from({ length: 200 }, (_, n) => `pay:ann:${n}`);
  for (const key of [...keys, 'pay:anna:1']) await locks.idempotent(key, () => 'paid');
  await run('eraseResults', { locks }).eraseResults('ann');
  expect(await Readable.from(locks.listResults()).toArray()).toMatchObject([{ key: 'pay:anna:1' }]);
});

it("Sentry hears of a lost lock, and not of the work's result", async () => {
  const sent: any[] = [];
  async function send([, items]) {
    for (const [, item] of items) sent.push(item);
    return {};
  }
  const transport: any = () => ({ send, flush: async () => true });
  Sentry.init({
    dsn: 'http://key@127.0.0.1/1',
    transport,
    defaultIntegrations: false,
    enableRuntimeChannelInjection: false,
  });
  afterTest(() => Sentry.close());
  const subscribeForTest = (name: string, listener) => {
    subscribe(name, listener);
    afterTest(() => unsubscribe(name, listener));
  };
  run('captureException', {
    require: (name) =>
      name.startsWith('node:') ? { subscribe: subscribeForTest } : jest.requireActual(name),
  });

  const { locks } = await startContext();
  const work = async () => {
    const { key, signal } = locks.current();
    await locks.forceRelease(key);
    await eventually(() => expect(signal.aborted).toBe(true));
    return 'secret';
  };
  await failureOf(locks.idempotent('pay:7', work, { label: 'pay' }));

  await Sentry.flush();
  expect(sent.filter((item) => item.exception)).toMatchObject([
    {
      tags: { label: 'pay' },
      extra: { key: 'idempotent:pay:7' },
      exception: { values: [{ type: 'LockLostError' }] },
    },
  ]);
  expect(JSON.stringify(sent)).not.toContain('secret');
});
