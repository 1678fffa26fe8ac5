// An application for a process of its own. Each of its routes debits a wallet in another way.
import { Controller, Injectable, Module, Param, Post, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Locked, LockModule, LockService } from 'nestjs-locked';
import { from, lastValueFrom } from 'rxjs';
import { stacks } from './stacks';

const WAIT_AT_BARRIER = 'SELECT pg_advisory_xact_lock_shared(1)::text';

export async function startWallets(name: string, connection: any, lock: object) {
  const db: any = await stacks[name](connection);
  const { Transactional } = db;
  const committing = { intercept: (_, next) => from(db.transaction(() => lastValueFrom(next.handle()))) };

  @Injectable()
  class Wallets {
    @Transactional()
    @Locked('wallet:{0}')
    async above(id: number) {
      await db.debit(id);
    }

    @Locked('wallet:{0}')
    @Transactional()
    async below(id: number) {
      await db.debit(id);
    }

    @Locked('wallet:{0}', { wait: '1s' })
    async impatient(id: number) {
      await db.debit(id);
    }

    onApplicationShutdown() {
      return db.close();
    }
  }

  @Controller(':id')
  class Routes {
    constructor(
      private readonly wallets: Wallets,
      private readonly locks: LockService,
    ) {}

    @Post('above')
    above(@Param('id') id: number) {
      return this.wallets.above(id);
    }

    @Post('below')
    below(@Param('id') id: number) {
      return this.wallets.below(id);
    }

    @Post('route')
    @Transactional()
    @Locked('wallet:{param.id}')
    async route(@Param('id') id: number) {
      await db.debit(id);
    }

    @Post('nested')
    @Transactional()
    async nested(@Param('id') id: number) {
      await this.wallets.below(id);
    }

    @Post('intercepted')
    @UseInterceptors(committing)
    @Locked('wallet:{param.id}')
    async intercepted(@Param('id') id: number) {
      await db.debit(id);
    }

    @Post('with-lock')
    @Transactional()
    async withLock(@Param('id') id: number) {
      await this.locks.withLock(`wallet:${id}`, () => db.debit(id));
    }

    @Post('read-again')
    @Transactional()
    async readAgain(@Param('id') id: number) {
      await db.read(id);
      await this.locks.withLock(`wallet:${id}`, () => db.debit(id, { refresh: true }));
    }

    @Post('twenty-keys')
    @Transactional()
    async twentyKeys(@Param('id') id: number) {
      for (let n = 0; n < 20; n++) await this.locks.withLock(`item:${id}:${n}`, () => {});
    }

    @Post('and/:other')
    @Transactional()
    async both(@Param('id') id: number, @Param('other') other: number) {
      await this.wallets.impatient(id);
      await db.query(WAIT_AT_BARRIER);
      await this.wallets.impatient(other);
    }

    @Post('slowly')
    @Transactional()
    async slowly(@Param('id') id: number) {
      await this.wallets.below(id);
      await db.query(WAIT_AT_BARRIER);
    }
  }

  @Module({
    imports: [...(db.imports ?? []), LockModule.forRoot(lock)],
    providers: [...(db.providers ?? []), Wallets],
    controllers: [Routes],
  })
  class AppModule {}

  const app = await NestFactory.create(AppModule, { logger: ['warn', 'error'] });
  db.attach?.(app);
  await app.listen(0, '127.0.0.1');
  return app;
}
