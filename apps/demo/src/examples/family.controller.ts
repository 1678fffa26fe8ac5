import { Body, Controller, Get, Param, ParseIntPipe, Post, Put } from '@nestjs/common';
import { Locked, LockService, RateLimited } from 'nestjs-locked';
import { Hold } from '../whole-number.pipe';
import { type Span, work } from '../work';

/** Several keys, readers and writers, permits, and a rate limit. */
@Controller()
export class FamilyController {
  constructor(private readonly locks: LockService) {}

  /** Takes both accounts or neither. Transfers in opposite directions cannot deadlock. */
  @Post('transfers/:from/:to')
  @Locked((from: number, to: number) => [`account:${from}`, `account:${to}`])
  async transfer(
    @Param('from', ParseIntPipe) from: number,
    @Param('to', ParseIntPipe) to: number,
    @Hold() hold: number,
  ): Promise<Span & { from: number; to: number }> {
    return { from, to, ...(await this.work(hold)) };
  }

  /** Readers share the catalog... */
  @Get('catalog')
  @Locked('catalog', { mode: 'read' })
  readCatalog(@Hold() hold: number): Promise<Span> {
    return this.work(hold);
  }

  /** ...and a writer has it alone. */
  @Put('catalog')
  @Locked('catalog')
  writeCatalog(@Hold() hold: number): Promise<Span> {
    return this.work(hold);
  }

  /** Three at a time, over all instances. */
  @Post('pdf')
  @Locked('pdf', { limit: 3 })
  renderPdf(@Hold() hold: number): Promise<Span> {
    return this.work(hold);
  }

  /** Five a minute for each phone. The sixth gets 429 and a Retry-After header. */
  @Post('sms')
  @RateLimited('sms:{body.phone}', { limit: 5, per: '1m' })
  async sendSms(@Body() body: { phone: string }): Promise<{ sentTo: string }> {
    return { sentTo: body.phone };
  }

  private work(hold: number): Promise<Span> {
    return work(hold, this.locks.current()?.signal);
  }
}
