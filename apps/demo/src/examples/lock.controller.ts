import { Controller, Get, Param, ParseIntPipe, Post } from '@nestjs/common';
import { Locked, LockService } from 'nestjs-locked';
import { Database } from '../database';
import { Hold } from '../whole-number.pipe';
import { type Span, work } from '../work';

/** One lock, three ways. */
@Controller()
export class LockController {
  constructor(
    private readonly locks: LockService,
    private readonly database: Database,
  ) {}

  /** Tries once: while one request is inside, any other gets 409. */
  @Get('testLock')
  @Locked('lockKey', { wait: 0, ttl: '10s' })
  async testLock(@Hold() hold: number): Promise<string> {
    await work(hold, this.locks.current()?.signal);
    return 'Lock acquired and business logic executed';
  }

  /** Queues: requests for one order take turns, and other orders do not wait for them. */
  @Post('orders/:id/pay')
  @Locked('order:{param.id}')
  async pay(@Param('id', ParseIntPipe) id: number, @Hold() hold: number): Promise<Span & { order: number }> {
    return { order: id, ...(await work(hold, this.locks.current()?.signal)) };
  }

  /** By hand: a read, then a write, with no update lost in between. */
  @Post('counter')
  increment(@Hold() hold: number): Promise<{ count: number; token: number }> {
    return this.locks.withLock('counter', async ({ signal, token }) => {
      const count = ((await this.database.read<number>('counter')) ?? 0) + 1;
      await work(hold, signal);
      await this.database.write('counter', count);
      return { count, token };
    });
  }
}
