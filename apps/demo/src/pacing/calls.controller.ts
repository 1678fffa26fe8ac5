import { Controller, Inject, Param, ParseUUIDPipe, Post } from '@nestjs/common';
import { Paced } from 'nestjs-locked';
import { Arrival, type Visit } from '../crowd';
import { SETTINGS, type Settings } from '../settings';
import { Provider } from './provider';

const limits = { calls: { limit: 4, per: '1s' } };

export interface Call extends Visit {
  /** What the provider answered. */
  status: number;
}

/** The same call to a provider twice. The decorator is the only difference. */
@Controller('accounts/:id')
export class CallsController {
  constructor(
    private readonly provider: Provider,
    @Inject(SETTINGS) private readonly settings: Settings,
  ) {}

  /** The default `wait` is a minute, which is longer than the page would wait to hear of a fault. */
  @Post('call')
  @Paced('api:{param.id}', { limits, wait: '5s' })
  call(@Param('id', ParseUUIDPipe) account: string, @Arrival() asked: number): Promise<Call> {
    return this.send(account, asked);
  }

  @Post('call-unpaced')
  callUnpaced(@Param('id', ParseUUIDPipe) account: string, @Arrival() asked: number): Promise<Call> {
    return this.send(account, asked);
  }

  private async send(account: string, asked: number): Promise<Call> {
    const began = Date.now();
    const status = await this.provider.call(account);
    return { instance: this.settings.instance, status, asked, began, ended: Date.now() };
  }
}
