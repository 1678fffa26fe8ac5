import { randomUUID } from 'node:crypto';
import { Controller, Get, Headers, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { Database } from '../database';
import { Hold } from '../whole-number.pipe';
import { work } from '../work';

const Order = (): ParameterDecorator => Headers('idempotency-key');

interface Receipt {
  charge: string;
}

/** The same payment twice. The decorator is the only difference. */
@Controller()
export class PaymentsController {
  constructor(private readonly database: Database) {}

  /** Charges once for each Idempotency-Key. With signed-in users, the key would have `{user.id}` and no `shared`. */
  @Post('payments')
  @Idempotent('payment:{header.idempotency-key}', { keep: '1h', shared: true })
  pay(@Order() order: string, @Hold() hold: number): Promise<Receipt> {
    return this.chargeCard(`charges:${order}`, hold);
  }

  @Post('payments-unprotected')
  payUnprotected(@Order() order: string, @Hold() hold: number): Promise<Receipt> {
    return this.chargeCard(`unprotected-charges:${order}`, hold);
  }

  /** The card's statement for an order. It also has the charges whose answers were lost. */
  @Get('payments/charges')
  charges(@Order() order: string): Promise<string[]> {
    return this.database.list(`charges:${order}`);
  }

  @Get('payments-unprotected/charges')
  unprotectedCharges(@Order() order: string): Promise<string[]> {
    return this.database.list(`unprotected-charges:${order}`);
  }

  /** Stands for a payment provider: every call is a new charge, with an id of its own. */
  private async chargeCard(statement: string, milliseconds: number): Promise<Receipt> {
    await work(milliseconds);
    const charge = randomUUID();
    // The card is charged even if Redis is late with the entry. To throw now would let a retry charge it again.
    await this.database.append(statement, charge).catch(() => {});
    return { charge };
  }
}
