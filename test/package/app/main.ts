// A user's application. The tests copy it out of the checkout, and compile it against the installed package.
import 'reflect-metadata';
import { Controller, Get, Module, Param, ParseIntPipe, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { Locked, LockModule, LockService, RateLimited } from 'nestjs-locked';
import { concatMap } from 'rxjs';

@Controller()
class OrdersController {
  private finish = () => {};

  constructor(private readonly locks: LockService) {}

  /** The first route that Nest builds, so the global interceptors must be watched by then. */
  @Post('orders/:id/refund')
  @Locked((id: number) => `order:${id}`, { wait: '30s' })
  async refund(@Param('id', ParseIntPipe) id: number) {
    return { id };
  }

  /** Holds its lock until POST /finish. */
  @Post('orders/:id/pay')
  @Locked('order:{param.id}', { wait: 0 })
  async pay(@Param('id', ParseIntPipe) id: number) {
    await new Promise<void>((resolve) => (this.finish = resolve));
    return { id, key: this.locks.current()?.key };
  }

  @Post('finish')
  finishPayment() {
    this.finish();
  }

  @Get('limited')
  @RateLimited('limited', { limit: 1, per: '1m' })
  async limited() {
    return process.versions.node;
  }
}

const url = process.env.REDIS_URL!;
const client = process.env.OWN_CLIENT ? new Redis(url) : undefined;

@Module({ imports: [LockModule.forRoot({ redis: client ?? url })], controllers: [OrdersController] })
class AppModule {}

async function main() {
  const app = await NestFactory.create(AppModule, { logger: ['warn', 'error'] });
  if (client) {
    const holders = async () => (await app.get(LockService).inspect('order:7')).holders.length;
    const commit = async (value: object) => ({ ...value, holdersAtCommit: await holders() });
    app.useGlobalInterceptors({ intercept: (_, next) => next.handle().pipe(concatMap(commit)) });
  }
  await app.listen(0, '127.0.0.1');
  process.once('disconnect', () => app.close().then(() => client?.disconnect()));
  process.send!(await app.getUrl());
}

void main();
