import { setTimeout as sleep } from 'node:timers/promises';
import { Body, Controller, Injectable, Post } from '@nestjs/common';
import { Locked, RateLimited, RateLimitError } from 'nestjs-locked';
import { lastValueFrom, Observable, of } from 'rxjs';
import { failureOf, platforms, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();

describe('@RateLimited', () => {
  it('counts each key across instances on Express and Fastify, after the pipes', async () => {
    const sent: string[] = [];
    @Controller()
    class Sms {
      @Post()
      @RateLimited('sms:{body.phone}', { limit: 5, per: '1h' })
      async send(@Body('phone', { transform: (phone) => phone?.trim() }) phone: string) {
        sent.push(phone);
      }
    }
    const apps = await Promise.all(
      platforms.map((platform) => startApp({ platform, lock: redis.options, controllers: [Sms] })),
    );
    const post = (i: number, phone?: string) => apps[i % 2].http.post('/').send({ phone });
    const responses = await Promise.all(Array.from({ length: 12 }, (_, i) => post(i, '555' + ' '.repeat(i))));
    expect(responses.map(({ status }) => status).sort()).toEqual([
      ...Array(5).fill(201),
      ...Array(7).fill(429),
    ]);
    await post(0, '556').expect(201);
    await post(1).expect(400);
    expect(sent).toEqual([...Array(5).fill('555'), '556']);
  });

  @Injectable()
  class Mailer {
    @RateLimited((to: string) => `mail:${to}`, { limit: 1, per: '1s' })
    async send(to: string) {
      return to;
    }
    @RateLimited('same', { limit: 1, per: '1h' })
    @Locked('same', { wait: 0 })
    async both() {
      return 'ran';
    }
    @RateLimited('feed', { limit: 1, per: '1h' })
    feed(): Observable<string> {
      return of('item');
    }
  }
  const start = async () =>
    (await startContext({ lock: redis.options, providers: [Mailer] })).app.get(Mailer);

  it('allows a call on a service once retryAfter has passed, whatever was refused meanwhile', async () => {
    const mailer = await start();
    const [first, error] = await Promise.all([
      mailer.send('ann'),
      failureOf(mailer.send('ann')),
      failureOf(mailer.send('ann')),
    ]);
    expect(first).toBe('ann');
    expect(error).toBeInstanceOf(RateLimitError);
    expect(error.key).toBe('mail:ann');
    // A Node timer may fire a millisecond early.
    await sleep(error.retryAfter + 2);
    expect(await mailer.send('ann')).toBe('ann');
  });

  it('shares nothing with a lock of the same name', async () => {
    const mailer = await start();
    expect(await mailer.both()).toBe('ran');
    await expect(mailer.both()).rejects.toBeInstanceOf(RateLimitError);
  });

  it('keeps an Observable an Observable', async () => {
    const mailer = await start();
    expect(await lastValueFrom(mailer.feed())).toBe('item');
    await expect(lastValueFrom(mailer.feed())).rejects.toBeInstanceOf(RateLimitError);
  });
});
