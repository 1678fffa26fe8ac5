// A service's result meets the route's serializer only after it has been remembered, under options that it cannot know.
import { ClassSerializerInterceptor } from '@nestjs/common';
import { Exclude, Expose, Transform, Type } from 'class-transformer';
import Decimal from 'decimal.js';
import { Types } from 'mongoose';
import { logged, startContext } from '../../nest/harness';
import { valueOrStatus } from '../../nest/replay/helpers';

class Unmarked {
  id = 7;
  riskScore = 93;
  _internal = 1;
}
class Excluding extends Unmarked {
  @Exclude() password = 'secret';
  @Exclude({ toPlainOnly: true }) pin = 'secret';
}
class Exposing extends Excluding {
  @Expose() name = 'Ann';
  @Expose() unset?: string;
  @Expose() get greeting() {
    return `Hello, ${this.name}`;
  }
}
class Heir extends Exposing {
  extra = 1;
}
@Exclude()
class OnlyExposed extends Unmarked {
  @Expose() name = 'Ann';
}
class HeirOfOnlyExposed extends OnlyExposed {}
@Expose()
class AllExposed extends Unmarked {}
class Nesting {
  @Expose() one = new Unmarked();
  @Expose() @Type(() => Exposing) many = [new Exposing()];
  @Expose() @Type(() => Excluding) plain = { id: 7, password: 'secret' };
  @Expose() byName = new Map([['ann', new Unmarked()]]);
  @Expose() @Type(() => Date) at = new Date(0);
}
class Sharing {
  whole = { id: 7, riskScore: 93 };
  @Type(() => OnlyExposed) narrowed = this.whole;
}
class Harmless {
  @Expose() @Transform(({ value }) => value.trim()) name = 'Ann';
}
class Spelling {
  @Expose() @Transform(({ value }) => String(value)) id = new Types.ObjectId();
}
class Printing {
  @Expose() @Type(() => String) total = new Decimal('19.99');
}

class Grouped extends Unmarked {
  @Expose({ groups: ['admin'] }) notes = 'late payer';
}
class Versioned extends Unmarked {
  @Expose({ until: 2 }) legacy = 1;
}
class Masking {
  @Transform(({ value, options }) => (options.groups ? '***' : value)) card = '4242';
}
class Converting {
  @Type(() => Number) price = '19.99';
}
class Parsing {
  @Transform(({ value }) => value * 100, { toClassOnly: true }) cents = 1999;
}
class ReadOnly {
  @Exclude({ toClassOnly: true }) id: number;
  constructor(id?: number) {
    this.id = id;
  }
}
class Narrowing {
  @Type(() => OnlyExposed) user = new Unmarked();
}
class Mapping {
  @Expose() @Type(() => OnlyExposed) byName = new Map([['ann', new OnlyExposed()]]);
}
class Naming {
  @Transform(({ value }) => value.id) user = new Unmarked();
}
class Discriminating {
  @Type(() => Unmarked, { discriminator: { property: 'kind', subTypes: [{ name: 'heir', value: Heir }] } })
  user = new Heir();
}
class Spreading {
  @Expose() user = new Unmarked();
  toJSON() {
    return { user: { ...this.user } };
  }
}

const KEPT = {
  Unmarked,
  Excluding,
  Exposing,
  Heir,
  OnlyExposed,
  HeirOfOnlyExposed,
  AllExposed,
  Nesting,
  Sharing,
  Harmless,
  Spelling,
  Printing,
};
const REFUSED = {
  Grouped,
  Versioned,
  Masking,
  Converting,
  Parsing,
  ReadOnly,
  Narrowing,
  Mapping,
  Naming,
  Discriminating,
  Spreading,
};

const OPTIONS = [
  {},
  { excludeExtraneousValues: true },
  { strategy: 'excludeAll' },
  { groups: ['admin'] },
  { version: 2 },
  { excludePrefixes: ['_'] },
] as const;

/** What clients get of a value under each set of options: by itself, in a list and in a plain object. */
function answersOf(value: object): string[] {
  const serializer = new ClassSerializerInterceptor(undefined);
  return OPTIONS.flatMap((options) =>
    [value, [value], { data: value }].map((body) => JSON.stringify(serializer.serialize(body, options))),
  );
}

async function replayOf(value: object, types?: any[]): Promise<any> {
  const { locks } = await startContext();
  await locks.idempotent('key', () => value, { types });
  return valueOrStatus(locks.idempotent('key', () => 'a second run', { types }));
}

it.each(Object.entries(KEPT))(
  '%s gives a retry the first answer under any options, also through a second idempotent call',
  async (_, Class) => {
    const value = new Class();
    const replay = await replayOf(value);
    expect(answersOf(replay)).toEqual(answersOf(value));
    expect(answersOf(await replayOf(replay))).toEqual(answersOf(value));
  },
);

it('without a serializer, a retry does not show an exposed getter, as the first answer did not', async () => {
  const replay = await replayOf(new Exposing());
  expect([replay.greeting, JSON.stringify(replay)]).toEqual([
    'Hello, Ann',
    '{"id":7,"riskScore":93,"_internal":1,"name":"Ann"}',
  ]);
});

describe.each(Object.entries(REFUSED))('%s', (name, Class) => {
  it('is not kept, and the log names it', async () => {
    expect(await replayOf(new Class(7))).toBe(410);
    expect(logged(new RegExp(`${name} .*\`types\``))).toHaveLength(1);
  });

  it('gives a retry the first answer under any options, once its classes are in `types`', async () => {
    const value = new Class(7);
    const replay = await replayOf(value, [Class, Unmarked, Heir]);
    expect(answersOf(replay)).toEqual(answersOf(value));
  });
});

it.each(Object.entries({ Spelling, Printing }))(
  '%s is not kept where only its part is in `types`, which would then be shown by its internals',
  async (_, Class) => expect(await replayOf(new Class(), [Decimal, Types.ObjectId])).toBe(410),
);

it('a class in `types` does not escape the @Type() of a holder that is not', async () => {
  expect(await replayOf(new Narrowing(), [Unmarked])).toBe(410);
});

describe('a class in `types` with a part that is not', () => {
  class Doubling {
    price = new Decimal('1.5');
    get double() {
      return this.price.times(2).toString();
    }
  }
  class InJson {
    price = new Decimal('1.5');
    toJSON() {
      return { price: this.price.toFixed(2) };
    }
  }
  class InCents {
    @Transform(({ value }) => (value instanceof Decimal ? value.times(100).toNumber() : value))
    price = new Decimal('1.5');
  }

  it.each(Object.entries({ Doubling, InCents, InJson, Discriminating }))(
    'is not kept if it needs that part to have its class: %s',
    async (_, Class) => expect(await replayOf(new Class(), [Class])).toBe(410),
  );

  it('is kept if it does not', async () => {
    expect(answersOf(await replayOf(new Naming(), [Naming]))[0]).toBe('{"user":7}');
  });
});
