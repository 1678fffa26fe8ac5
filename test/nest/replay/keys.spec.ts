/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
// Which requests are duplicates of one another.
import { Body, Controller, Post, UseGuards } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { logged, platforms, useRedis } from '../harness';
import { signIn } from './helpers';
import { REPLAYED, runs, startApi, work } from './work';

const redis = useRedis();
const KEY = 'pay:{ip}:{header.idempotency-key}';

@Controller()
@UseGuards(signIn)
class Routes {
  @Post(['pay', 'refund'])
  @Idempotent(KEY)
  pay() {
    return work();
  }
  @Post('mine')
  @Idempotent('pay:{user.id}:{header.idempotency-key}')
  mine() {
    return work();
  }
  @Post('shared')
  @Idempotent('pay:{header.idempotency-key}', { shared: true, fingerprint: false })
  shared() {
    return work();
  }
  @Post('sum')
  @Idempotent(KEY, { fingerprint: (body: { sum: number }) => body.sum })
  sum(@Body() _body: { sum: number }) {
    return work();
  }
  @Post('webhook')
  @Idempotent('webhook:{body.id}')
  webhook(@Body() _event: object) {
    return work();
  }
}

describe.each(platforms)('@Idempotent on %s', (platform) => {
  const instance = () => startApi({ platform, lock: redis.options, controllers: [Routes] });
  const start = async () => [await instance(), await instance()];

  it('a key is the same bare and in quotes, and a missing or empty one gets 400', async () => {
    const [a, b] = await start();
    await a.post('/pay', String.raw`a"b\c`).expect('{"run":1}');
    await b.post('/pay', String.raw`"a\"b\\c"`).expect('{"run":1}');
    await b.post('/pay', 'x'.repeat(255)).expect('{"run":2}');
    await a.http.post('/pay').expect(400, /header\.idempotency-key/);
    for (const key of ['""', 'x'.repeat(2000)]) await a.post('/pay', key).expect(400);
  });

  it('a key that comes with another path, query or body gets 422, whatever the order of fields', async () => {
    const [a, b] = await start();
    await a.post('/pay?x=1&y=2').send({ to: 'ann', sum: 5 }).expect(201);
    await b.post('/pay?y=2&x=1').send({ sum: 5, to: 'ann' }).expect(201);
    await b
      .post('/pay?x=1&y=2')
      .send({ to: 'ann', sum: 6 })
      .expect(422, /IDEMPOTENCY_MISMATCH/);
    await b.post('/pay?x=1&y=3').send({ to: 'ann', sum: 5 }).expect(422);
    await b.post('/refund?x=1&y=2').send({ to: 'ann', sum: 5 }).expect(422);
    expect(runs).toBe(1);
  });

  it('the fingerprint can be a function or `false`, and a key without a header has none', async () => {
    const [a, b] = await start();
    for (const path of ['/sum', '/shared', '/webhook']) {
      const { text } = await a.post(path, path).send({ id: 7, sum: 5, attempt: 1 });
      await b.post(path, path).send({ id: 7, sum: 5, attempt: 2 }).expect(201, text);
    }
    await b.post('/sum', '/sum').send({ sum: 6 }).expect(422);
  });

  it("no user gets another's answer, however they choose their keys", async () => {
    const [a, b] = await start();
    await a.post('/mine', 'b:c').set('Authorization', 'a').expect('{"run":1}');
    await b.post('/mine', 'c').set('Authorization', 'a:b').expect('{"run":2}');
    await b.post('/mine', 'b:c').set('Authorization', 'z').expect('{"run":3}');
    // Nor by spelling out a whole record on a route whose key has no user.
    for (const name of await redis.server.client.keys('*:result:*')) {
      const { headers } = await b.post('/shared', name.split(':result:pay:')[1]).expect(201);
      expect(headers[REPLAYED]).toBeUndefined();
    }
    await b.post('/mine', 'b:c').set('Authorization', 'a').expect('{"run":1}');
  });

  it('a key without the user is refused for a signed-in user, unless it is `shared`', async () => {
    const [a, b] = await start();
    await a.post('/pay').expect(201);
    await b.post('/pay').set('Authorization', 'bob').expect(500);
    expect(logged(/Routes\.pay.*\{user\.id\}.*shared/)).toHaveLength(1);
    await a.post('/shared', 's').set('Authorization', 'ann').expect('{"run":2}');
    await b.post('/shared', 's').set('Authorization', 'bob').expect('{"run":2}');
  });
});
