import { inspect } from 'node:util';
import { RedisModule, RedisService } from '@liaoliaots/nestjs-redis';
import { Injectable, Module } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { Locked, LockModule, LockService, MemoryLockStore } from 'nestjs-locked';
import { afterTest, eventually, failureOf, gate, logger, logs, startContext, useRedis } from '../harness';

const redis = useRedis();

function connect(options = {}) {
  const client = new Redis(redis.server.url, options);
  afterTest(() => client.disconnect());
  return client;
}
/** Includes the one that asks. */
const connections = async () => Number((await redis.server.info('clients')).connected_clients);

describe('LockModule', () => {
  it.each([
    ['a URL', () => redis.server.url],
    ['a URL with spaces around it', () => ` ${redis.server.url}\r\n`],
    ['ioredis options', () => ({ host: '127.0.0.1', port: redis.server.port })],
    ['a client', () => connect()],
    ['a lazy client', () => connect({ lazyConnect: true })],
  ])('locks the Redis key lock:<key>, given %s', async (_, target) => {
    const { locks } = await startContext({ lock: { redis: target() } });
    const observer = connect();
    expect(await locks.withLock('order:7', () => observer.exists('lock:order:7'))).toBe(1);
    expect(await observer.exists('lock:order:7')).toBe(0);
  });

  it('takes the client of @liaoliaots/nestjs-redis through forRootAsync, and is global', async () => {
    @Injectable()
    class Orders {
      constructor(
        readonly locks: LockService,
        private readonly redis: RedisService,
      ) {}
      @Locked('order:{0}')
      async pay(id: number) {
        return this.redis.getOrThrow().exists(`shop:order:${id}`);
      }
    }
    @Module({ providers: [Orders] })
    class Feature {}
    const { app, locks } = await startContext({
      lock: null,
      imports: [
        Feature,
        RedisModule.forRoot({ config: { url: redis.server.url } }),
        LockModule.forRootAsync({
          inject: [RedisService],
          useFactory: (service: RedisService) => ({ redis: service.getOrThrow(), prefix: 'shop:' }),
        }),
      ],
    });
    expect(await app.get(Orders).pay(7)).toBe(1);
    expect(app.get(Orders).locks).toBe(locks);
  });

  it('takes text from @nestjs/config as its defaults, which a call overrides', async () => {
    const settings = { URL: redis.server.url, TTL: ' 60000 ', WAIT: '0' };
    const { locks } = await startContext({
      lock: null,
      imports: [
        LockModule.forRootAsync({
          imports: [ConfigModule.forRoot({ ignoreEnvFile: true, load: [() => settings] })],
          inject: [ConfigService],
          useFactory: async (config: ConfigService) => ({
            redis: config.get<string>('URL'),
            ttl: config.get<string>('TTL'),
            wait: config.get<string>('WAIT'),
            maxHold: config.get<string>('UNSET'),
          }),
        }),
      ],
    });
    const held = await locks.acquire('defaults');
    expect((await locks.inspect('defaults')).holders[0].expiresIn).toBeGreaterThan(30_000);
    const patient = locks.withLock('defaults', async () => 'waited', { wait: '30s' });
    const start = performance.now();
    await expect(locks.acquire('defaults')).rejects.toMatchObject({ code: 'LOCK_BUSY' });
    // The built-in `wait`, which must not apply.
    expect(performance.now() - start).toBeLessThan(5000);
    await held.release();
    expect(await patient).toBe('waited');
  });

  it('applies its reentrant and maxHold defaults to decorated methods', async () => {
    @Injectable()
    class Jobs {
      constructor(private readonly locks: LockService) {}
      @Locked('job')
      async overrun(depth: number) {
        if (depth > 0) return this.overrun(depth - 1);
        const { signal } = this.locks.current();
        await eventually(() => expect(signal.aborted).toBe(true));
      }
    }
    const lock = { store: new MemoryLockStore(), reentrant: true, maxHold: '200ms', wait: 0 };
    const { app } = await startContext({ lock, providers: [Jobs] });
    await expect(app.get(Jobs).overrun(1)).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  it("opens no more connections under load, closes its own, and leaves the user's client as it was", async () => {
    const client = connect();
    // Until it is ready, ioredis has listeners of its own on it.
    await client.ping();
    await eventually(async () => expect(await connections()).toBe(2));
    const before = { options: { ...client.options }, listeners: client.eventNames() };
    const { locks, close, reaches } = await startContext({ lock: { ...redis.options, redis: client } });
    const idle = await connections();
    const finish = gate();
    const calls = Array.from({ length: 200 }, (_, i) => locks.withLock(`key:${i % 20}`, () => finish));
    await reaches('key:19', 1, 9);
    expect(await connections()).toBe(idle);
    finish.open();
    await Promise.all(calls);
    await close();
    await eventually(async () => expect(await connections()).toBe(2));
    expect({ options: client.options, listeners: client.eventNames() }).toEqual(before);
  });

  it('says that it is missing when a decorator is used without it', async () => {
    @Injectable()
    class Orders {
      @Locked('order')
      async pay() {}
    }
    @Module({ providers: [Orders] })
    class Forgetful {}
    const startAndCall = async () => {
      const app = await NestFactory.createApplicationContext(Forgetful, { logger, abortOnError: false });
      afterTest(() => app.close());
      await app.get(Orders).pay();
    };
    await expect(startAndCall()).rejects.toThrow(/LockModule/);
  });

  it('refuses to be imported twice, which could split one key over two stores', async () => {
    @Module({ imports: [LockModule.forRoot({ store: new MemoryLockStore() })] })
    class Feature {}
    await expect(startContext({ imports: [Feature] })).rejects.toThrow(/imported twice/);
  });

  it('fails the start-up on a wrong password, names the cause and shows no password', async () => {
    const admin = connect();
    await admin.acl('SETUSER', 'shop', 'on', '>right', '~*', '&*', '+@all');
    const url = `redis://shop:wrong-secret@127.0.0.1:${redis.server.port}`;
    const error = await failureOf(startContext({ lock: { redis: url } }));
    expect(error.message).toMatch(/password/i);
    expect(inspect([error, logs], { depth: 9 })).not.toContain('wrong-secret');
    await eventually(async () => expect(await connections()).toBe(2));
  });
});

describe('a module option', () => {
  const store = () => ({ store: new MemoryLockStore() });

  it.each<[string, () => any, RegExp]>([
    ['no options', () => ({}), /redis/],
    ['an unset variable as redis', () => ({ redis: undefined }), /redis/],
    ['an empty redis', () => ({ redis: ' ' }), /redis/],
    ['a number as redis', () => ({ redis: redis.server.port }), /redis/],
    ['a URL of another kind', () => ({ redis: `http://127.0.0.1:${redis.server.port}` }), /redis:\/\//],
    ['redis and store', () => ({ ...store(), redis: redis.server.url }), /redis.*store/s],
    ['a quorum of two', () => ({ quorum: [redis.server.url, redis.server.url] }), /quorum/],
    ['a store class', () => ({ store: MemoryLockStore }), /store/],
    ['a ttl in seconds', () => ({ ...store(), ttl: 10 }), /ttl.*milliseconds/s],
    ['an endless ttl', () => ({ ...store(), ttl: Infinity }), /ttl/],
    ['an empty ttl', () => ({ ...store(), ttl: '' }), /ttl/],
    ['a negative wait', () => ({ ...store(), wait: -1 }), /wait/],
    ['NaN as wait', () => ({ ...store(), wait: NaN }), /wait/],
    ['words as maxHold', () => ({ ...store(), maxHold: 'a while' }), /maxHold.*a while/s],
    ['words as shutdownTimeout', () => ({ ...store(), shutdownTimeout: 'later' }), /shutdownTimeout/],
    ['a number as prefix', () => ({ redis: redis.server.url, prefix: 7 }), /prefix/],
    ['a misspelt name', () => ({ ...store(), tll: '5s' }), /tll/],
  ])('stops the start-up and names the cause: %s', async (_, options, cause) => {
    await expect(async () => startContext({ lock: options() })).rejects.toThrow(cause);
  });

  it('stops the start-up when the factory returns nothing', async () => {
    const imports = [LockModule.forRootAsync({ useFactory: () => undefined })];
    await expect(startContext({ lock: null, imports })).rejects.toThrow(/options must be an object/);
  });

  it.each([
    ['20s', 20_000],
    ['2 Minutes', 120_000],
    ['  1.5 h ', 5_400_000],
    ['40000', 40_000],
    [30_000.4, 30_000],
  ])('reads the duration %p', async (ttl, milliseconds) => {
    const { locks } = await startContext({ lock: { ...redis.options, ttl } });
    const before = performance.now();
    await using lock = await locks.acquire('key');
    const [{ expiresIn }] = (await locks.inspect(lock.key)).holders;
    expect(expiresIn).toBeLessThanOrEqual(milliseconds);
    expect(expiresIn).toBeGreaterThan(milliseconds - (performance.now() - before) - 2);
  });
});
