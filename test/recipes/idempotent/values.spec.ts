// The same answer, or none.
import { inspect, types } from 'node:util';
import v8 from 'node:v8';
import { ClassSerializerInterceptor, Injectable } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { Exclude, Expose, instanceToPlain, Transform, Type } from 'class-transformer';
import Decimal from 'decimal.js';
import fc from 'fast-check';
import { IdempotencyMismatchError, Idempotent, MemoryLockStore, ResultNotKeptError } from 'nestjs-locked';
import { failureOf, logged, startContext, useRedis } from '../../nest/harness';
import { valueOrStatus } from '../../nest/replay/helpers';
import { runs } from '../../stores/properties/runs';

class Plain {
  constructor(public part: unknown) {}
}
class Hiding extends Plain {
  @Exclude() secret = 'secret';
}
class Euros extends Plain {
  @Transform(({ value }) => value / 100, { toPlainOnly: true }) cents = 1999;
}
class Renaming extends Plain {
  @Expose({ name: 'amount' }) cents = 1999;
}
class Showing extends Plain {
  @Expose() declare part: unknown;
  riskScore = 93;
}
class Rounding extends Plain {
  cents = 1999;
  toJSON() {
    return { ...this, cents: 20 };
  }
}
class Private {
  readonly #part: unknown;
  constructor(part: unknown) {
    this.#part = part;
  }
  get part() {
    return this.#part;
  }
}
const CLASSES = [Plain, Hiding, Euros, Renaming, Showing, Rounding, Private];

class Computing extends Plain {
  get euros() {
    return '19.99';
  }
}
class Selecting extends Plain {
  cents = 1999;
  toJSON() {
    return { part: this.part };
  }
}
class Printing extends Plain {
  @Type(() => String) total = new Decimal('1.50');
}
class Calling extends Plain {
  total = () => 1999;
}
/** Its constructor takes its JSON, which is rounded. */
class Money {
  readonly amount: number;
  constructor(amount: unknown) {
    this.amount = Number(amount);
  }
  toJSON() {
    return this.amount.toFixed(2);
  }
}
class View {
  @Expose() part: unknown;
  @Expose() euros: string;
  @Expose() secret: string;
}

/** Values of JavaScript's own types, among the given wrappers. */
function valuesWith(...wrappers: ((part: unknown) => unknown)[]) {
  const leaf = fc.oneof(
    fc.constantFrom(undefined, null, true, false, 0, -0, NaN, Infinity, '', '0', 'null'),
    fc.double(),
    fc.bigInt(),
    fc.string({ unit: 'binary', maxLength: 3 }),
    fc.date(),
    fc.uint8Array({ maxLength: 3 }).map((bytes) => Buffer.from(bytes)),
    fc.float64Array({ maxLength: 2 }),
    fc.constantFrom(/a/, /a/g, /b/),
  );
  const name = fc.constantFrom('a', 'b', '0', '__proto__', 'constructor', 'toJSON', 'type', '$type');
  return fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 3 },
      leaf,
      fc.array(tie('value'), { maxLength: 3 }),
      fc.array(fc.tuple(name, tie('value')), { maxLength: 3 }).map(Object.fromEntries),
      fc.array(fc.tuple(leaf, tie('value')), { maxLength: 2 }).map((entries) => new Map(entries)),
      fc.array(tie('value'), { maxLength: 2 }).map((members) => new Set(members)),
      ...wrappers.map((wrap) => tie('value').map(wrap)),
    ),
  })).value;
}

/** All that a caller can read of a value, less the fields that are excluded. With `named`, also its classes. */
function readable(value: any, named: boolean): unknown {
  const read = (part: unknown) => readable(part, named);
  if (types.isMap(value) || types.isSet(value)) return [inspect(value, { depth: -1 }), [...value].map(read)];
  if (Array.isArray(value)) return value.map(read);
  if (Object.prototype.toString.call(value) !== '[object Object]') return inspect(value);
  const names = value instanceof Private ? ['part'] : Object.keys(value).filter((name) => name !== 'secret');
  const type = named ? Object.getPrototypeOf(value).constructor.name : '';
  return { type, fields: names.sort().map((name) => [name, read(value[name])]) };
}

describe('for any value', () => {
  let keys = 0;
  async function replayOf(locks, value: unknown) {
    const key = `key:${++keys}`;
    await locks.idempotent(key, () => value);
    return locks.idempotent(key, () => 'a second run');
  }
  const instances = valuesWith(...CLASSES.map((Type) => (part) => new Type(part)));

  it("of JavaScript's own types, a duplicate gets an equal one", async () => {
    const { locks } = await startContext();
    const property = fc.asyncProperty(valuesWith(), async (value) => {
      expect(readable(await replayOf(locks, value), true)).toEqual(readable(value, true));
    });
    await fc.assert(property, runs(300));
  });

  it.each([
    ['without `types`', []],
    ['with every class in `types`', CLASSES],
  ])('with instances in it, a duplicate gets the same fields or ResultNotKeptError, %s', async (_, types) => {
    const { locks } = await startContext({ lock: { store: new MemoryLockStore(), types } });
    const seen = { kept: 0, refused: 0 };
    const property = fc.asyncProperty(instances, async (value) => {
      const outcome = await replayOf(locks, value).catch((error) => error);
      seen[outcome instanceof ResultNotKeptError ? 'refused' : 'kept']++;
      if (outcome instanceof ResultNotKeptError) return;
      const named = types.length > 0;
      expect(readable(outcome, named)).toEqual(readable(value, named));
      expect(inspect(outcome, { depth: null })).not.toContain("'secret'");
    });
    await fc.assert(property, runs(500));
    expect(Math.min(seen.kept, seen.refused)).toBeGreaterThan(50);
  });

  it('a client gets the same JSON from a duplicate, with or without a serializer, or ResultNotKeptError', async () => {
    const { locks } = await startContext();
    const wrapped = fc
      .tuple(fc.jsonValue({ maxDepth: 1 }), fc.array(fc.constantFrom(...CLASSES), { maxLength: 3 }))
      .map(([json, classes]) => classes.reduce<unknown>((part, Type) => new Type([part]), json));
    const property = fc.asyncProperty(wrapped, async (value) => {
      const outcome = await replayOf(locks, value).catch((error) => error);
      if (outcome instanceof ResultNotKeptError) return;
      for (const options of [{}, { excludeExtraneousValues: true }, { strategy: 'excludeAll' as const }]) {
        const shown = (each: unknown) => JSON.stringify(instanceToPlain(each, options));
        expect(shown(outcome)).toBe(shown(value));
      }
      expect(JSON.stringify(outcome)).toBe(JSON.stringify(value).replaceAll(',"secret":"secret"', ''));
    });
    await fc.assert(property, runs(300));
  });

  it.each([
    ['no options', {}],
    ['`excludeExtraneousValues`', { excludeExtraneousValues: true }],
    ['`ignoreDecorators`', { ignoreDecorators: true }],
    ['an entity as its `type`', { type: Hiding }],
    ['a view as its `type`', { type: View, excludeExtraneousValues: true }],
  ])('behind a serializer with %s, a client gets the same JSON or ResultNotKeptError', async (_, options) => {
    const serializer = new ClassSerializerInterceptor(undefined, options);
    const { locks } = await startContext({ providers: [{ provide: APP_INTERCEPTOR, useValue: serializer }] });
    const shown = (value: any) => {
      try {
        return JSON.stringify(serializer.serialize(value, options));
      } catch (error) {
        return error.message;
      }
    };
    const classes = [...CLASSES, Computing, Selecting, Printing, Calling];
    const leaf = fc.oneof(
      fc.jsonValue({ maxDepth: 1 }),
      fc.integer().map((cents) => new Decimal(cents).div(100)),
      fc.integer().map((cents) => new Money(cents / 1000)),
    );
    const wrappers = [
      ...classes.map((Type) => (part) => new Type(part)),
      (part) => ({ part }),
      (part) => [part],
    ];
    const values = fc
      .tuple(leaf, fc.array(fc.constantFrom(...wrappers), { maxLength: 2 }))
      .map(([part, wraps]) => wraps.reduce<unknown>((inner, wrap) => wrap(inner), part));
    const seen = { kept: 0, refused: 0 };
    const property = fc.asyncProperty(
      values,
      fc.subarray([...classes, Decimal, Money]),
      async (value, types) => {
        const key = `key:${++keys}`;
        await locks.idempotent(key, () => value, { types });
        const outcome = await locks.idempotent(key, () => 'a second run', { types }).catch((error) => error);
        seen[outcome instanceof ResultNotKeptError ? 'refused' : 'kept']++;
        if (!(outcome instanceof ResultNotKeptError)) expect(shown(outcome)).toBe(shown(value));
      },
    );
    await fc.assert(property, runs(400));
    expect(Math.min(seen.kept, seen.refused)).toBeGreaterThan(50);
  });

  it('two different fingerprints never pass for one, and two equal ones always do', async () => {
    const { locks } = await startContext();
    const small = fc.constantFrom<unknown>(
      ...[null, 0, 1, 1n, '1', NaN, Infinity, -Infinity, true, 'true', '', [], {}, [null], [undefined]],
      ...[
        new Date(0),
        new Date(0).toJSON(),
        new Date(NaN),
        /a/,
        /b/,
        new Map(),
        new Set(),
        new Set([1]),
        [1],
      ],
      ...[new Map([[1, 1]]), [[1, 1]], Buffer.from([1]), Buffer.from([1]).toJSON(), new Uint8Array([1])],
      ...[{ 0: 1 }, new Uint8Array([1]).buffer, new Uint8Array([2]).buffer, '\ud800', '\ud801', 2n ** 64n],
    );
    const check = async (one: unknown, other: unknown) => {
      const key = `key:${++keys}`;
      const call = (part: unknown) => locks.idempotent(key, () => 'ran', { fingerprint: [part] });
      if ((await call(one).catch((error) => error)) !== 'ran') return;
      expect(await call(one)).toBe('ran');
      const [left, right] = [one, other].map((each) => JSON.stringify(readable(each, false)));
      if (left !== right) await expect(call(other)).rejects.toThrow(/fingerprint|different/);
    };
    await fc.assert(fc.asyncProperty(small, small, check), runs(2000));
  });
});

describe('a value that a copy would change is not kept, and the first call logs its class', () => {
  class Sealed {
    readonly #cents = 1999;
    cents() {
      return this.#cents;
    }
  }

  it.each([
    ['Private', () => new Private(1999)],
    ['Sealed', () => ({ deep: [new Sealed()] })],
    ['Rounding', () => new Rounding(1)],
    ['Renaming', () => new Renaming(undefined)],
    ['Response', () => new Response('paid')],
    ['Headers', () => new Headers({ a: 'b' })],
    ['URLSearchParams', () => new URLSearchParams('a=b')],
    ['Promise', () => ({ later: Promise.resolve(1) })],
    ['WeakMap', () => new WeakMap()],
    ['a function', () => ({ rows: [], parse: () => 1 })],
  ])('%s', async (name, make) => {
    const { locks } = await startContext();
    const value = make();
    expect(await locks.idempotent('key', () => value)).toBe(value);
    expect(logged(new RegExp(name))).toHaveLength(1);
    expect(await valueOrStatus(locks.idempotent('key', () => 'again'))).toBe(410);
  });

  it('also when its class is in `types` without functions that can reach its private fields', async () => {
    const { locks } = await startContext();
    const call = () => valueOrStatus(locks.idempotent('key', () => new Private(1999), { types: [Private] }));
    await call();
    expect(await call()).toBe(410);
  });
});

describe('`types`', () => {
  const entry = { type: Private, store: ({ part }) => part, restore: (part) => new Private(part) };
  async function replayOf(value: unknown, types: any[]): Promise<any> {
    const { locks } = await startContext();
    expect(await locks.idempotent('key', () => value, { types })).toBe(value);
    return valueOrStatus(locks.idempotent('key', () => 'again', { types }));
  }

  it('takes a pair of functions, whose stored form may have other such classes in it', async () => {
    const copy = await replayOf(new Map([['a', new Private(new Decimal('0.1'))]]), [entry, Decimal]);
    expect(copy.get('a').part.plus('0.2').toString()).toBe('0.3');
  });

  it('brings back instances that refer to each other', async () => {
    const parent = new Plain(undefined);
    parent.part = [new Plain(parent)];
    const copy = await replayOf(parent, [Plain]);
    expect([copy instanceof Plain, copy.part[0].part === copy]).toEqual([true, true]);
  });

  it('gives 410 if what a pair of functions stores refers back to its instance', async () => {
    const parent = new Private([]);
    (parent.part as unknown[]).push({ parent });
    expect(await replayOf(parent, [entry])).toBe(410);
  });

  it.each([
    ['alone', (part, holder) => holder],
    ['after the part itself', (part, holder) => [part, holder]],
  ])("gives 410 for an instance that reads a listed part's excluded field, %s", async (_, make) => {
    class Holder {
      constructor(readonly part: Hiding) {}
      get hasSecret() {
        return Boolean(this.part.secret);
      }
    }
    const part = new Hiding(1);
    expect(await replayOf(make(part, new Holder(part)), [Holder, Hiding])).toBe(410);
  });

  describe('gives 410 if something is computed from an excluded field', () => {
    class ByGetter extends Hiding {
      get hasSecret() {
        return Boolean(this.secret);
      }
    }
    class ByTransform extends Hiding {
      @Transform(({ obj }) => Boolean(obj.secret)) hasSecret = false;
    }
    class ByMethod extends Hiding {
      @Expose() hasSecret() {
        return Boolean(this.secret);
      }
    }
    class ByJson extends Hiding {
      toJSON() {
        return { hasSecret: Boolean(this.secret) };
      }
    }
    it.each(Object.entries({ ByGetter, ByTransform, ByMethod, ByJson }))('%s', async (_, Type) => {
      expect(await replayOf(new Type(1), [Type])).toBe(410);
    });
  });

  it("does not give an instance of a subclass its parent's class", async () => {
    expect(await replayOf(new Euros(1), [Plain])).toBe(410);
  });

  it.each(['store', 'restore'])('gives 410, and no second run, if `%s` throws', async (name) => {
    const failing = { ...entry, [name]: () => JSON.parse('{') };
    expect(await replayOf(new Private(1), [failing])).toBe(410);
  });

  it('refuses two classes with one name, which a stored result could not tell apart', async () => {
    const [one, other] = [1, 2].map(() => class Price {});
    const failure = await failureOf(
      startContext({ lock: { store: new MemoryLockStore(), types: [one, other] } }),
    );
    expect(failure.message).toMatch(/types.*Price/s);
  });
});

function cyclic() {
  const parent = new Plain(undefined);
  parent.part = [parent];
  return parent;
}

it('a decorator and a call by hand with one key and one fingerprint share a result', async () => {
  @Injectable()
  class Payments {
    @Idempotent(() => 'key', { fingerprint: () => 1999 })
    async pay() {
      return 'paid';
    }
  }
  const { app, locks } = await startContext({ providers: [Payments] });
  await app.get(Payments).pay();
  expect(await locks.idempotent('key', () => 'again', { fingerprint: 1999 })).toBe('paid');
});

it.each([
  ['a function', () => 1],
  ['a symbol', Symbol('a')],
  ['a promise', Promise.resolve(1)],
  ['private fields', new Private(1)],
  ['a cycle', cyclic()],
  ['a web request', new Headers({ a: 'b' })],
])('a fingerprint with %s in it is refused with a message, and the work does not run', async (_, part) => {
  const { locks } = await startContext();
  const work = jest.fn();
  const failure = await failureOf(locks.idempotent('key', work, { fingerprint: { part } }));
  expect(failure).not.toBeInstanceOf(IdempotencyMismatchError);
  expect([failure.message, work.mock.calls]).toEqual([expect.stringContaining('fingerprint'), []]);
});

describe('on Redis', () => {
  const redis = useRedis();

  it("a result is marked as V8's format 15, which every supported Node reads, where V8 writes 16", async () => {
    const { locks } = await startContext({ lock: redis.options });
    const later = jest.spyOn(v8, 'serialize');
    later.mockImplementation((value) => (later.mockRestore(), v8.serialize(value).fill(16, 1, 2)));
    await locks.idempotent('key', () => 'paid');
    expect(jest.isMockFunction(v8.serialize)).toBe(false);
    const record = await redis.server.client.get('test:~locked:result:key');
    expect(v8.deserialize(Buffer.from(record.split(' ').at(-1), 'base64'))).toEqual({ value: 'paid' });
  });

  it("a result that a later Node wrote in V8's format 16 is read", async () => {
    const { locks } = await startContext({ lock: redis.options });
    const value = { at: new Date(7), cents: 1999n, raw: Buffer.from('a') };
    const bytes = v8.serialize({ value });
    bytes[1] = 16;
    const record = `${Date.now() + 60_000} run - ${bytes.toString('base64')}`;
    await redis.server.client.set('test:~locked:result:key', record);
    expect(await locks.idempotent('key', () => 'again')).toEqual(value);
  });
});
