import { Controller, Inject, NotFoundException, Param, ParseUUIDPipe, Post } from '@nestjs/common';
import { Locked } from 'nestjs-locked';
import { Arrival, type Visit } from '../crowd';
import { Database } from '../database';
import { SETTINGS, type Settings } from '../settings';
import { work } from '../work';

const LOOKUP_MS = 25;
const PAYMENT_MS = 200;

export interface Purchase extends Visit {
  /** The stock that this buyer read. */
  saw: number;
  bought: boolean;
}

/** The same checkout twice. The decorator is the only difference. */
@Controller('sales/:sale')
export class ShopController {
  constructor(
    private readonly database: Database,
    @Inject(SETTINGS) private readonly settings: Settings,
  ) {}

  @Post('buy')
  @Locked('sale:{param.sale}')
  buy(@Param('sale', ParseUUIDPipe) sale: string, @Arrival() asked: number): Promise<Purchase> {
    return this.checkout(sale, asked);
  }

  @Post('buy-unlocked')
  buyUnlocked(@Param('sale', ParseUUIDPipe) sale: string, @Arrival() asked: number): Promise<Purchase> {
    return this.checkout(sale, asked);
  }

  private async checkout(sale: string, asked: number): Promise<Purchase> {
    const began = Date.now();
    const stock = await this.database.read<number>(`stock:${sale}`);
    if (stock === undefined) throw new NotFoundException('There is no such sale');
    await work(LOOKUP_MS);
    if (stock > 0) {
      await work(PAYMENT_MS);
      await this.database.write(`stock:${sale}`, stock - 1);
    }
    return {
      instance: this.settings.instance,
      saw: stock,
      bought: stock > 0,
      asked,
      began,
      ended: Date.now(),
    };
  }
}
