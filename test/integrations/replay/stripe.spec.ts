// Stripe's own SDK is the client of an API that has one decorator. It talks only to a proxy on loopback.
import {
  ArgumentsHost,
  Body,
  Catch,
  Controller,
  ExecutionContext,
  HttpCode,
  Post,
  ServiceUnavailableException,
  UseFilters,
  UseGuards,
} from '@nestjs/common';
import { IdempotencyMismatchError, Idempotent } from 'nestjs-locked';
import Stripe from 'stripe';
import { afterTest, complaints, failureOf, platforms, startApp, useRedis } from '../../nest/harness';
import { host } from '../../support/network/ports';
import { startProxy } from '../../support/network/proxy';

const redis = useRedis();

let runs: number;
let declines: number;
beforeEach(() => void (runs = declines = 0));

class CardDeclined extends Error {}

@Catch(CardDeclined, IdempotencyMismatchError)
class StripeErrors {
  catch(error: Error, host: ArgumentsHost) {
    const response = host.switchToHttp().getResponse();
    if (error instanceof IdempotencyMismatchError)
      return void response.status(422).send({ error: { type: 'idempotency_error', message: 'Reused' } });
    const message = `Decline number ${++declines}`;
    response.status(402).send({ error: { type: 'card_error', code: 'card_declined', message } });
  }
}

const merchantOfApiKey = {
  canActivate(context: ExecutionContext) {
    const request = context.switchToHttp().getRequest();
    request.merchant = { id: request.headers.authorization.replace('Bearer key_of_', '') };
    return true;
  },
};

@Controller('v1')
@UseGuards(merchantOfApiKey)
@UseFilters(StripeErrors)
@Idempotent('pay:{request.merchant.id}:{header.idempotency-key}', {
  optional: true,
  keepIf: ({ status }) => status < 500,
})
class Api {
  @Post('charges')
  @HttpCode(200)
  async charge(@Body() { amount, source }: Record<string, string>) {
    const run = ++runs;
    if (source === 'declined') throw new CardDeclined();
    if (source === 'flaky' && run === 1) throw new ServiceUnavailableException();
    return { id: `ch_${run}`, amount: Number(amount) };
  }
}

describe.each(platforms)("Stripe's SDK against a controller on %s", (platform) => {
  async function start() {
    const { url, http } = await startApp({ platform, lock: redis.options, controllers: [Api] });
    const proxy = await startProxy(Number(new URL(url).port));
    afterTest(() => proxy.stop());
    const clientOf = (merchant: string) =>
      new Stripe(`key_of_${merchant}`, {
        host,
        port: proxy.port,
        protocol: 'http',
        maxNetworkRetries: 2,
        telemetry: false,
      });
    const dropNextAnswer = () => void proxy.when('requests', 'POST /v1/charges', (link) => link.cutAtReply());
    return { http, clientOf, charges: clientOf('ann').charges, dropNextAnswer };
  }
  const charge = (source = 'good', amount = 1999) => ({ amount, currency: 'eur', source });

  it('a charge whose answer is dropped is made once', async () => {
    const { charges, dropNextAnswer } = await start();
    dropNextAnswer();
    const paid = await charges.create(charge());
    expect([paid, runs]).toEqual([{ id: 'ch_1', amount: 1999 }, 1]);
    expect(paid.lastResponse.headers['idempotent-replayed']).toBe('true');
  });

  it("a decline whose answer is dropped comes again as the exception filter's own 402", async () => {
    const { charges, dropNextAnswer } = await start();
    dropNextAnswer();
    expect(await failureOf(charges.create(charge('declined')))).toMatchObject({
      type: 'StripeCardError',
      statusCode: 402,
      code: 'card_declined',
      message: 'Decline number 1',
      headers: { 'idempotent-replayed': 'true' },
    });
    expect([runs, complaints()]).toEqual([1, []]);
  });

  it('a 503 is tried again, and the success after it is remembered', async () => {
    const { charges } = await start();
    const pay = () => charges.create(charge('flaky'), { idempotencyKey: 'k' });
    expect([(await pay()).id, (await pay()).id, runs]).toEqual(['ch_2', 'ch_2', 2]);
  });

  it('a changed request gets 422, which is not remembered', async () => {
    const { charges } = await start();
    const pay = (amount: number) => charges.create(charge('good', amount), { idempotencyKey: 'k' });
    await pay(1999);
    expect(await failureOf(pay(5))).toMatchObject({ statusCode: 422, rawType: 'idempotency_error' });
    expect([(await pay(1999)).id, runs]).toEqual(['ch_1', 1]);
  });

  it('two merchants who choose one key each get their own charge', async () => {
    const { clientOf } = await start();
    const pay = async (merchant: string) =>
      (await clientOf(merchant).charges.create(charge(), { idempotencyKey: 'k' })).id;
    expect([await pay('ann'), await pay('bob'), await pay('ann')]).toEqual(['ch_1', 'ch_2', 'ch_1']);
  });

  it('a client that sends no key is served each time', async () => {
    const { http } = await start();
    const pay = () => http.post('/v1/charges').set('Authorization', 'Bearer key_of_ann').send(charge());
    await pay().expect(200, { id: 'ch_1', amount: 1999 });
    await pay().expect(200, { id: 'ch_2', amount: 1999 });
  });
});
