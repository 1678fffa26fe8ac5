import { randomUUID } from 'node:crypto';
import { Controller, Inject, ParseBoolPipe, Post, Query, Req } from '@nestjs/common';
import type { Request } from 'express';
import { Crowd } from '../crowd';
import { Database } from '../database';
import { SETTINGS, type Settings } from '../settings';
import { WholeNumberPipe } from '../whole-number.pipe';
import type { Purchase } from './shop.controller';

interface Race {
  store: 'redis' | 'memory';
  stock: number;
  sold: number;
  buyers: Purchase[];
}

/** Opens a sale, and sends it a crowd of buyers. */
@Controller('race')
export class RaceController {
  constructor(
    private readonly crowd: Crowd,
    private readonly database: Database,
    @Inject(SETTINGS) private readonly settings: Settings,
  ) {}

  @Post()
  async race(
    @Query('locked', ParseBoolPipe) locked: boolean,
    @Query('buyers', new WholeNumberPipe({ min: 2, max: 20, otherwise: 10 })) count: number,
    @Query('stock', new WholeNumberPipe({ min: 1, max: 10, otherwise: 3 })) stock: number,
    @Req() { socket }: Request,
  ): Promise<Race> {
    const sale = randomUUID();
    await this.database.write(`stock:${sale}`, stock);

    const path = `/sales/${sale}/${locked ? 'buy' : 'buy-unlocked'}`;
    const buyers = await this.crowd.send<Purchase>(socket, path, count);
    const sold = buyers.filter((buyer) => buyer.bought).length;
    return { store: this.settings.redisUrl ? 'redis' : 'memory', stock, sold, buyers };
  }
}
