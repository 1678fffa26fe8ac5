// A user's application on Fastify.
import 'reflect-metadata';
import { Controller, Module, Post, Sse, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Idempotent, Locked, LockModule } from 'nestjs-locked';
import { delay, of } from 'rxjs';

@Controller()
class ShopController {
  private runs = 0;

  @Post('pay')
  @Idempotent('pay')
  async pay() {
    return { runs: ++this.runs };
  }

  @Sse('feed')
  @UseInterceptors({ intercept: (_, next) => next.handle() })
  @Locked('feed', { wait: 50 })
  feed() {
    return of({ data: 'news' }).pipe(delay(20));
  }
}

@Module({ imports: [LockModule.forRoot({ redis: process.env.REDIS_URL! })], controllers: [ShopController] })
class AppModule {}

async function main() {
  const app = await NestFactory.create(AppModule, new FastifyAdapter(), { logger: ['warn', 'error'] });
  await app.listen(0, '127.0.0.1');
  process.send!(await app.getUrl());
}

void main();
