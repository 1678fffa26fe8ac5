/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import { ApolloDriver } from '@nestjs/apollo';
import { Controller, ExecutionContext, Get, Headers, Injectable, Ip, UseGuards } from '@nestjs/common';
import { GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { Locked, LockService, RateLimited, RunOnce } from 'nestjs-locked';
import { failureOf, platforms, startApp, startContext } from '../harness';

const signIn = {
  canActivate(context: ExecutionContext) {
    const request = context.getType() === 'http' ? context.getArgByIndex(0) : context.getArgByIndex(2).req;
    if (request.headers.authorization) request.user = { id: request.headers.authorization };
    return true;
  },
};
const ann = { authorization: 'ann', 'X-TENANT-ID': 'north' };

describe.each(platforms)('a key from the request on %s', (platform) => {
  @Controller()
  @UseGuards(signIn)
  class Keys {
    constructor(private readonly locks: LockService) {}
    @Get('wallet')
    @Locked('wallet:{Header.X-Tenant-Id}:{user.id}')
    async wallet() {
      return this.locks.current().key;
    }
    @Get('job')
    @RateLimited('job:{user.id}', { limit: 1, per: '1h' })
    @RunOnce('job:{user.id}', { per: '1h' })
    async job() {
      return this.locks.current().key;
    }
    @Get('ip')
    @Locked('{ip}')
    async ip() {
      return this.locks.current().key;
    }
    @Get('position')
    @Locked('{0}:{1}')
    async position(@Headers('x-tenant-id') _tenant: string, @Ip() _ip: string) {
      return this.locks.current().key;
    }
  }
  @Resolver()
  class Wallets {
    constructor(private readonly locks: LockService) {}
    @Query(() => String)
    @UseGuards(signIn)
    @Locked('{header.x-tenant-id}:{user.id}:{ip}')
    async wallet() {
      return this.locks.current().key;
    }
  }
  const start = () =>
    startApp({
      platform,
      controllers: [Keys],
      fastify: { trustProxy: true },
      setup: (app) => platform === 'express' && app.getHttpAdapter().getInstance().set('trust proxy', true),
    });

  it('reads the user and a header in any letter case, in every decorator', async () => {
    const { http } = await start();
    await http.get('/wallet').set(ann).expect('wallet:north:ann');
    await http.get('/job').set(ann).expect('run-once:job:ann');
    await http.get('/job').set(ann).expect(429);
    await http.get('/job').set({ authorization: 'bob' }).expect('run-once:job:bob');
  });

  it('gives one key to each IPv4 address and each IPv6 /64, however they are written', async () => {
    const { http } = await start();
    const keys = {
      '203.0.113.7': ['203.0.113.7', '::ffff:203.0.113.7', '::FFFF:cb00:7107', '203.0.113.7:4711'],
      '2001:db8:0:1::/64': ['2001:db8:0:1::1', '2001:0DB8::1:a:b:c:d', '[2001:db8:0:1::2]:4711'],
      '2001:db8:0:0::/64': ['2001:db8::1', '2001:db8::'],
      'fe80:0:0:0::/64': ['fe80::1%eth0'],
    };
    for (const [key, spellings] of Object.entries(keys)) {
      for (const ip of spellings) await http.get('/ip').set('x-forwarded-for', ip).expect(key);
    }
  });

  it('leaves the address in an @Ip() argument as it is', async () => {
    const { http } = await start();
    await http.get('/position').set(ann).set('x-forwarded-for', '2001:db8::1').expect('north:2001:db8::1');
  });

  it('names the missing header in a 400, and answers 401 when nobody is signed in', async () => {
    const { http } = await start();
    for (const path of ['/wallet', '/position']) await http.get(path).expect(400, /header\.x-tenant-id must/);
    await http.get('/wallet').set('x-tenant-id', 'x'.repeat(2000)).set({ authorization: 'ann' }).expect(400);
    await http.get('/wallet').set('x-tenant-id', 'north').expect(401);
  });

  it('says so when the method is called by hand', async () => {
    const { app } = await start();
    await expect(app.get(Keys).ip()).rejects.toThrow(/\{ip\}.*Keys\.ip.*called by hand/);
  });

  it('works in a GraphQL resolver', async () => {
    const { http } = await startApp({
      platform,
      imports: [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })],
      providers: [Wallets],
    });
    const call = async (headers: object) =>
      (
        await http
          .post('/graphql')
          .set({ ...headers })
          .send({ query: '{ wallet }' })
      ).body;
    expect(await call(ann)).toEqual({ data: { wallet: 'north:ann:127.0.0.1' } });
    expect((await call({})).errors[0].message).toContain('header.x-tenant-id');
  });
});

it.each(['{user.id}', '{header.host}', '{ip}'])('%s on a service stops the start-up', async (key) => {
  @Injectable()
  class Wallets {
    @Locked(key)
    async pay() {}
  }
  const { message } = await failureOf(startContext({ providers: [Wallets] }));
  expect(message).toContain(`${key} reads the request`);
  expect(message).toContain('Wallets.pay');
});
