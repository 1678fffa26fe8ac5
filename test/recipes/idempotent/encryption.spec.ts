import { Readable } from 'node:stream';
import { inspect } from 'node:util';
import { Controller, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { failureOf, logs, startApp, startContext, useRedis } from '../../nest/harness';
import { valueOrStatus } from '../../nest/replay/helpers';

const redis = useRedis();
const [OLD, NEW] = ['old', 'new'].map((name) => name.padEnd(32, '-secret'));
const CARD = '4242424242424242';
const nameOf = (key: string) => `test:~locked:result:${key}`;

let runs: number;
beforeEach(() => void (runs = 0));

async function instance(...encryptionKeys: string[]) {
  const lock = encryptionKeys.length > 0 ? { ...redis.options, encryptionKeys } : redis.options;
  const { locks } = await startContext({ lock });
  return (key: string) => valueOrStatus(locks.idempotent(key, () => `${CARD} in run ${++runs}`));
}

/** Whether the card's number is in a stored text, as it is or in base64 from any offset. */
async function cardInRedis() {
  const { client } = redis.server;
  const texts: string[] = await client.mget(await client.keys(nameOf('*')));
  const decoded = texts
    .flatMap((text) => text.split(/[^\w+/-]/))
    .flatMap((word) => [0, 1, 2, 3].map((at) => Buffer.from(word.slice(at), 'base64').toString('latin1')));
  return [...texts, ...decoded].some((text) => text.includes(CARD));
}

it('Redis has no result in the clear, whether a value or a response', async () => {
  @Controller()
  class Cards {
    @Post()
    @Idempotent('route')
    async add() {
      return { card: CARD, run: ++runs };
    }
  }
  const lock = { ...redis.options, encryptionKeys: [NEW] };
  const { http, locks } = await startApp({ lock, controllers: [Cards] });
  const pay = await instance(NEW);
  for (let call = 0; call < 2; call++) {
    await http.post('/').expect(201, { card: CARD, run: 1 });
    expect(await pay('value')).toBe(`${CARD} in run 2`);
  }
  expect(await cardInRedis()).toBe(false);
  expect(await Readable.from(locks.listResults('route')).toArray()).toMatchObject([{ status: 201 }]);

  await (
    await instance()
  )('plain');
  expect(await cardInRedis()).toBe(true);
});

it('a key is rotated in two deploys, and at each stage old and new instances replay each other', async () => {
  const stages = [await instance(OLD), await instance(OLD, NEW), await instance(NEW, OLD)];
  for (const [deploy, [a, b]] of [stages.slice(0, 2), stages.slice(1)].entries()) {
    expect(await a(`a${deploy}`)).toBe(await b(`a${deploy}`));
    expect(await b(`b${deploy}`)).toBe(await a(`b${deploy}`));
  }
  const last = await instance(NEW);
  expect([await last('b1'), await last('a0'), runs]).toEqual([`${CARD} in run 4`, 410, 4]);
});

it('a result from before encryption still opens', async () => {
  const [plain, encrypting] = [await instance(), await instance(NEW)];
  expect([await plain('key'), await encrypting('key')]).toEqual(Array(2).fill(`${CARD} in run 1`));
});

it('a result that cannot be decrypted gives 410, and never a second run', async () => {
  const { client } = redis.server;
  const pay = await instance(NEW);
  await pay('key');
  const record: string = await client.get(nameOf('key'));
  const at = record.length - 10;
  await client.set(nameOf('changed'), record);
  await client.set(nameOf('cut'), record.slice(0, record.lastIndexOf(' ') + 9));

  const answers = [await (await instance(OLD))('key'), await (await instance())('key')];
  answers.push(await pay('changed'), await pay('cut'));
  await client.setrange(nameOf('key'), at, record[at] === 'A' ? 'B' : 'A');
  expect([...answers, await pay('key'), runs]).toEqual([410, 410, 410, 410, 410, 1]);
  expect(inspect(logs)).not.toMatch(new RegExp(`${CARD}|-secret`));
});

it('the same result is stored as another text each time', async () => {
  const { locks } = await startContext({ lock: { ...redis.options, encryptionKeys: [NEW] } });
  const bodies = new Set();
  for (let call = 0; call < 2; call++) {
    await locks.idempotent('key', () => CARD);
    bodies.add((await redis.server.client.getdel(nameOf('key'))).split(' ').at(-1));
  }
  expect(bodies.size).toBe(2);
});

it('a secret from a file opens the same results with or without its line end', async () => {
  const [a, b] = [await instance(`${NEW}\n`), await instance(NEW)];
  expect(await a('key')).toBe(await b('key'));
});

it.each([[['short-secret']], [[undefined, OLD]], [[]], [NEW]])(
  'start-up refuses the keys %j, and shows none of them',
  async (encryptionKeys: any) => {
    const failure = await failureOf(startContext({ lock: { ...redis.options, encryptionKeys } }));
    expect(failure.message).toMatch(/encryptionKeys.*32/s);
    expect(inspect([failure, logs])).not.toContain('-secret');
  },
);
