import { randomUUID } from 'node:crypto';
import { Controller, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-locked';
import { Hold } from '../whole-number.pipe';
import { work } from '../work';

interface Receipt {
  charge: string;
}

/** The same payment twice. The decorator is the only difference. */
@Controller()
export class PaymentsController {
  /** Charges once for each Idempotency-Key. With signed-in users, the key would have `{user.id}` and no `shared`. */
  @Post('payments')
  @Idempotent('payment:{header.idempotency-key}', { keep: '1h', shared: true })
  pay(@Hold() hold: number): Promise<Receipt> {
    return chargeCard(hold);
  }

  @Post('payments-unprotected')
  payUnprotected(@Hold() hold: number): Promise<Receipt> {
    return chargeCard(hold);
  }
}

/** Stands for a payment provider: every call is a new charge, with an id of its own. */
async function chargeCard(milliseconds: number): Promise<Receipt> {
  await work(milliseconds);
  return { charge: randomUUID() };
}
