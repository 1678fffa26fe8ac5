// An application for a process of its own, in which Sentry was started first. Sentry then wraps routes, `process`,
// `@OnEvent` and `@Cron` methods by itself. Each kind of method is here with Sentry's wrappers above ours, and below.
import { BullModule, Processor, WorkerHost } from '@nestjs/bullmq';
import { Controller, Injectable, Module, Param, Post, UseGuards } from '@nestjs/common';
import { APP_FILTER, NestFactory } from '@nestjs/core';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Cron, ScheduleModule } from '@nestjs/schedule';
import { SentryCron, SentryTraced, startSpan } from '@sentry/nestjs';
import { SentryGlobalFilter, SentryModule } from '@sentry/nestjs/setup';
import { Job } from 'bullmq';
import { Idempotent, Locked, LockModule, RunOnce } from 'nestjs-locked';
import { signIn } from '../../nest/replay/helpers';
import { stack } from '../../support/stack';
import { ON_DEMAND, tick } from '../../support/ticks';
import { now, sleep } from '../../support/wait';

type Report = (name: string, data: object) => void;

function classesFor(side: 'above' | 'below', report: Report) {
  const around = (theirs: unknown[], ...ours: unknown[]) =>
    side === 'above' ? stack(...theirs, ...ours) : stack(...ours, ...theirs);

  const work = (kind: string, who = '') =>
    startSpan({ name: `work of the ${kind} ${side}` }, async () => {
      const from = now();
      await sleep(15);
      report(`${kind} ${side}`, { who, from, to: now() });
      return who;
    });

  @Injectable()
  class Stock {
    @around([SentryTraced()], Locked('stock', { wait: '30s' }))
    async take(item: string) {
      return work('service', item);
    }

    @around([OnEvent(`sold ${side}`)], Locked('sales'))
    async onSold(item: string) {
      await work('listener', item);
    }

    @around([Cron('0 0 1 1 *', ON_DEMAND), SentryCron(`report-${side}`)], RunOnce(`report ${side}`))
    async report() {
      await work('cron');
    }
  }

  @Controller(side)
  @UseGuards(signIn)
  class Shop {
    constructor(
      private readonly stock: Stock,
      private readonly events: EventEmitter2,
    ) {}

    @Post('route/:item')
    @around([SentryTraced()], Idempotent(`order:${side}:{user.id}`), Locked('shop', { wait: '30s' }))
    async buy(@Param('item') item: string) {
      return work('route', item);
    }

    @Post('service/:item')
    take(@Param('item') item: string) {
      return this.stock.take(item);
    }

    @Post('listener/:item')
    async sell(@Param('item') item: string) {
      await this.events.emitAsync(`sold ${side}`, item);
      return item;
    }
  }

  @Processor(side)
  class Invoices extends WorkerHost {
    @around([SentryTraced()], Locked('customer:{0.name}'))
    async process(job: Job) {
      return work('processor', job.name);
    }
  }

  return { Shop, providers: [Stock, Invoices] };
}

export async function startShop(redis: { host: string; port: number }, report: Report) {
  const sides = [classesFor('above', report), classesFor('below', report)];
  @Module({
    imports: [
      SentryModule.forRoot(),
      LockModule.forRoot({ redis }),
      EventEmitterModule.forRoot(),
      ScheduleModule.forRoot(),
      BullModule.forRoot({ connection: redis }),
      BullModule.registerQueue({ name: 'above' }, { name: 'below' }),
    ],
    controllers: sides.map(({ Shop }) => Shop),
    providers: [
      { provide: APP_FILTER, useClass: SentryGlobalFilter },
      ...sides.flatMap((side) => side.providers),
    ],
  })
  class AppModule {}

  const app = await NestFactory.create(AppModule, { logger: ['warn', 'error'] });
  await app.listen(0, '127.0.0.1');
  return {
    url: await app.getUrl(),
    tick: (time: number) => tick(app, time),
  };
}
