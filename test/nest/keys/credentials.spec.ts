/* eslint-disable @typescript-eslint/no-unused-vars -- the keys read these arguments */
import { createHash } from 'node:crypto';
import { Controller, Get, Headers, Req } from '@nestjs/common';
import { RateLimited } from 'nestjs-locked';
import { failureOf, startApp, useRedis } from '../harness';

const redis = useRedis();

describe('a header that may be a credential', () => {
  function start(key: string) {
    @Controller()
    class Api {
      @Get()
      @RateLimited(key, { limit: 1, per: '1m' })
      async get(@Headers('Authorization') _one: string, @Headers() _all: object, @Req() _request: object) {}
    }
    return startApp({ lock: redis.options, controllers: [Api] });
  }

  it.each([
    '{header.x-api-key}',
    '{header.ApiKey}',
    '{header.cookie}',
    '{header.x-auth-token}',
    '{0}',
    '{1.authorization}',
    '{2.headers.authorization}',
  ])('fails start-up as %s, with both choices', async (key) => {
    const { message } = await failureOf(start(key));
    expect(message).toContain(key.replace('}', '|hash}'));
    expect(message).toContain(key.replace('}', '|plain}'));
    expect(message).toContain('will not share that key');
  });

  it.each(['{header.x-tenant-id}', '{header.idempotency-key}', '{header.x-author-id}'])('is not %s', (key) =>
    expect(start(key)).resolves.toBeDefined(),
  );

  it.each([
    [' | Hash ', createHash('sha256').update('sk_live_1').digest('hex').slice(0, 32)],
    ['|plain', 'sk_live_1'],
  ])('with "%s" is stored as %s', async (filter, stored) => {
    const { http } = await start(`api:{header.x-api-key${filter}}`);
    for (const status of [200, 429]) await http.get('/').set('x-api-key', 'sk_live_1').expect(status);
    await http.get('/').expect(400, /header.x-api-key must be/);
    expect(await redis.server.client.keys('*rate:*')).toEqual([`test:~locked:rate:60000:api:${stored}`]);
  });

  it('takes no other filter', () => expect(start('{ip|md5}')).rejects.toThrow('only in |hash or |plain'));
});
