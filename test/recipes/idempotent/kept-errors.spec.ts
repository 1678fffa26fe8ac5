// `keepIf` outside HTTP.
import { ConflictException, HttpException } from '@nestjs/common';
import { LockBusyError, ResultNotKeptError } from 'nestjs-locked';
import { failureOf, startContext } from '../../nest/harness';

class Declined extends Error {
  constructor(readonly reason: string) {
    super(`Declined: ${reason}`);
  }
}

/** What a duplicate is refused with, after work that threw `error`. */
async function replayOf(error: unknown, options = {}) {
  const { locks } = await startContext();
  const call = (work) => failureOf(locks.idempotent('key', work, { keepIf: () => true, ...options }));
  expect(await call(() => Promise.reject(error))).toBe(error);
  return call(() => 'a second run');
}

it.each([new ConflictException({ code: 'sold_out' }), new HttpException('Declined', 402)])(
  "one of Nest's exceptions comes back with its class, status and body: $name",
  async (error) => {
    const copy = await replayOf(error);
    const seen = (each) => [each.constructor, each.name, each.message, each.getStatus(), each.getResponse()];
    expect(seen(copy)).toEqual(seen(error));
  },
);

it('a plain Error comes back with its message and fields', async () => {
  const copy = await replayOf(Object.assign(new Error('Declined'), { code: 'card_declined' }));
  expect([copy.constructor, copy.message]).toEqual([Error, 'Declined']);
  expect(JSON.stringify(copy)).toBe('{"code":"card_declined"}');
});

it('an error of your own comes back if it is in `types`, and otherwise gives 410', async () => {
  const copy = await replayOf(new Declined('stolen'), { types: [Declined] });
  expect([copy.constructor, copy.message, copy.reason]).toEqual([Declined, 'Declined: stolen', 'stolen']);
  expect(await replayOf(new Declined('stolen'))).toBeInstanceOf(ResultNotKeptError);
});

it('an error with private fields gives 410, though it is in `types`', async () => {
  class Refused extends Error {
    readonly #code = 51;
    get code() {
      return this.#code;
    }
  }
  expect(await replayOf(new Refused(), { types: [Refused] })).toBeInstanceOf(ResultNotKeptError);
});

it("the status is 200, the exception's own, or 500", async () => {
  const { locks } = await startContext();
  const keepIf = jest.fn(() => false);
  const errors = [new ConflictException(), new Error('Away')];
  expect(await locks.idempotent('key', () => 'pending', { keepIf })).toBe('pending');
  for (const error of errors)
    await failureOf(locks.idempotent('key', () => Promise.reject(error), { keepIf }));
  expect(keepIf.mock.calls.flat()).toEqual([
    { value: 'pending', status: 200 },
    { error: errors[0], status: 409 },
    { error: errors[1], status: 500 },
  ]);
});

it('a refusal of our own, from inside the work, is never remembered', async () => {
  const { locks } = await startContext();
  const work = () => locks.withLock('account', () => 'paid', { wait: 0 });
  const pay = () => locks.idempotent('key', work, { keepIf: () => true });
  const lock = await locks.acquire('account');
  await expect(pay()).rejects.toThrow(LockBusyError);
  await lock.release();
  expect(await pay()).toBe('paid');
});

it('an error is remembered though it rolls its transaction back', async () => {
  const { locks } = await startContext();
  const work = jest.fn(() => Promise.reject(new HttpException('Declined', 402)));
  const options = { keepIf: () => true, onRollback: 'rerun' } as const;
  const pay = () => failureOf(locks.transaction(() => locks.idempotent('key', work, options)));
  expect([(await pay()).getStatus(), (await pay()).getStatus()]).toEqual([402, 402]);
  expect(work).toHaveBeenCalledTimes(1);
});

it('a value that is not to be kept runs again, also after its transaction has failed', async () => {
  const { locks } = await startContext();
  const keepIf = ({ value }: { value?: unknown }) => value !== 'pending';
  const failing = async () => {
    await locks.idempotent('key', () => 'pending', { keepIf });
    throw new Error('The commit failed');
  };
  await failureOf(locks.transaction(failing));
  expect(await locks.idempotent('key', () => 'paid', { keepIf })).toBe('paid');
});
