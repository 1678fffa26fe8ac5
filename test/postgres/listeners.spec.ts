// Events that are emitted inside a transaction, whose listeners ask for a key that the transaction has locked.
import { Injectable, Scope } from '@nestjs/common';
import { CommandHandler, CqrsModule, EventBus, EventsHandler, ofType, Saga } from '@nestjs/cqrs';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Locked } from 'nestjs-locked';
import { map, Observable } from 'rxjs';
import { eventually, failureOf, gate, logged } from '../nest/harness';
import { WAIT_AT_COMMIT } from './support/database';
import { rollBack, stackNames, useServers } from './support/harness';

const { servers, useStack } = useServers();

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);

  /** `fee` is the work of each listener. */
  async function startListeners(fee: (id: number) => Promise<unknown>) {
    const charged = gate();
    const charge = jest.fn((id: number) => fee(id).finally(charged.open));

    @Injectable()
    class Fees {
      constructor(private readonly events: EventEmitter2) {}

      @OnEvent('has the lock')
      @Locked('wallet:{0}')
      async locked(id: number) {
        await charge(id);
      }

      @Locked('wallet:{0}', { reentrant: true })
      async reentrant(id: number) {
        await charge(id);
      }

      @OnEvent('calls a locked method')
      async plain(id: number) {
        await this.reentrant(id);
      }

      @OnEvent('starts on the next turn', { async: true, promisify: true })
      async later(id: number) {
        await this.reentrant(id);
      }

      @OnEvent('has a transaction')
      async emitter(work: () => Promise<unknown>) {
        await work();
      }

      @OnEvent('awaits another event')
      async relay(id: number) {
        await this.events.emitAsync('has the lock', id);
      }
    }

    @Injectable({ scope: Scope.REQUEST })
    class ScopedFees {
      constructor(private readonly fees: Fees) {}

      @OnEvent('is request-scoped and calls a locked method')
      async plain(id: number) {
        await this.fees.reentrant(id);
      }

      @OnEvent('is request-scoped')
      @Locked('wallet:{0}')
      async locked(id: number) {
        await charge(id);
      }
    }

    const started = await start({ imports: [EventEmitterModule.forRoot()], providers: [Fees, ScopedFees] });
    return {
      ...started,
      events: started.app.get(EventEmitter2),
      fees: started.app.get(Fees),
      charge,
      charged,
    };
  }

  const separately = (id: number) => db.transaction(() => db.debit(id), 'REQUIRES_NEW');
  const aWhile = () => db.query('SELECT pg_sleep(0.05)');

  describe.each([
    'has the lock',
    'calls a locked method',
    'starts on the next turn',
    'awaits another event',
    'is request-scoped',
    'is request-scoped and calls a locked method',
  ])('a listener that %s', (event) => {
    it.each(['emit', 'emitAsync'])('waits for the commit if %s is not awaited', async (emit) => {
      const { locks, events, id, key, debits, charge, charged } = await startListeners(separately);
      await db.transaction(async () => {
        await locks.withLock(key, () => db.debit(id));
        void events[emit](event, id);
        await aWhile();
        expect(charge).not.toHaveBeenCalled();
        // The listener must not keep the transaction from the key while it waits.
        await locks.withLock(key, () => db.debit(id));
      });
      await charged;
      expect(await debits()).toBe(3);
    });

    it('joins the lock if the transaction awaits emitAsync', async () => {
      const { locks, events, id, key, debits } = await startListeners(db.debit);
      await db.transaction(async () => {
        await locks.withLock(key, () => db.debit(id));
        await events.emitAsync(event, id);
      });
      expect([await debits(), logged(/without waiting/)]).toEqual([2, []]);
    });
  });

  it('each of two listeners of one event waits for the commit', async () => {
    const { locks, events, id, key, debits, charge } = await startListeners(separately);
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      events.emit('has a transaction', aWhile);
      events.emit('has the lock', id);
      events.emit('has the lock', id);
      await aWhile();
      expect(charge).not.toHaveBeenCalled();
    });
    await eventually(async () => expect(await debits()).toBe(3));
  });

  it.each(['emit', 'emitAsync'])(
    'a listener runs after a rollback too if %s is not awaited',
    async (emit) => {
      const { locks, events, id, key, charge } = await startListeners(separately);
      const holder = await locks.acquire(key);
      const fail = async () => {
        void events[emit]('has the lock', id);
        await eventually(async () => expect((await locks.inspect(key)).waiting).toBe(1));
        await rollBack();
      };
      await failureOf(db.transaction(fail));
      await locks.inspect(key);
      await holder.release();
      await eventually(() => expect(charge).toHaveBeenCalledTimes(1));
    },
  );

  it("a listener's reentrant call waits for the commit of a transaction inside its emitter's lock", async () => {
    const { locks, events, id, key, debits, charged } = await startListeners(separately);
    const debit = async () => {
      await db.debit(id);
      events.emit('calls a locked method', id);
      await aWhile();
    };
    await locks.withLock(key, () => db.transaction(debit));
    await charged;
    expect(await debits()).toBe(2);
  });

  it('a listener re-enters a lock of its own without waiting for the commit', async () => {
    const work = jest.fn(async () => {});
    work.mockImplementationOnce(() => started.fees.reentrant(started.id));
    const started = await startListeners(work);
    await db.transaction(async () => {
      started.events.emit('has the lock', started.id);
      await started.charged;
    });
    expect(work).toHaveBeenCalledTimes(2);
  });

  it('a listener that its transaction awaits only later joins the lock after a second', async () => {
    const { locks, events, id, key, debits } = await startListeners(db.debit);
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      const handled = events.emitAsync('has the lock', id);
      await aWhile();
      await handled;
    });
    expect(await debits()).toBe(2);
  });

  it('a listener that nobody can await does not join after a second', async () => {
    const { locks, events, id, key, charge, charged } = await startListeners(separately);
    await db.transaction(async () => {
      await locks.withLock(key, () => {});
      events.emit('has the lock', id);
      await db.query('SELECT pg_sleep(1.2)');
      expect(charge).not.toHaveBeenCalled();
    });
    await charged;
  });

  it('a listener joins the lock of an emitter that awaits it, although nobody awaits that emitter', async () => {
    const { locks, events, id, key, debits } = await startListeners(db.debit);
    const debit = async () => {
      await locks.withLock(key, () => db.debit(id));
      await events.emitAsync('has the lock', id);
    };
    events.emit('has a transaction', () => db.transaction(debit));
    await eventually(async () => expect(await debits()).toBe(2));
  });

  it('a listener that the transaction calls by hand joins the lock', async () => {
    const { locks, fees, id, key, debits } = await startListeners(db.debit);
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      await fees.locked(id);
      await fees.plain(id);
    });
    expect(await debits()).toBe(3);
  });

  it("a listener's reentrant call queues for its emitter's lock, which may have more to write", async () => {
    const { locks, events, id, key, charge, charged } = await startListeners(separately);
    await locks.withLock(key, async () => {
      events.emit('calls a locked method', id);
      await aWhile();
      expect(charge).not.toHaveBeenCalled();
    });
    await charged;
  });

  it('a listener does not wait ten minutes for an emitter that is waiting for it', async () => {
    const { locks, events, fees } = await startListeners(separately);
    const hold = (id: number, work: () => Promise<unknown>) => locks.withLock(`wallet:${id}`, work);
    const inTransaction = (id: number, emit: () => Promise<unknown>) =>
      db.transaction(async () => {
        await hold(id, () => db.debit(id));
        await emit();
      });
    const emit = async (event: string, given: unknown) => void (await events.emitAsync(event, given));
    const lockBelow = (id: number) =>
      db.transaction(async () => void (await fees.locked(id)), 'REQUIRES_NEW');
    const emitters = [
      (id: number) => hold(id, () => emit('has the lock', id)),
      (id: number) => inTransaction(id, () => emit('has a transaction', () => lockBelow(id))),
      // A transaction by hand does not say whether it has a connection of its own.
    ].slice(0, name === 'pg by hand' ? 1 : 2);

    const debits = emitters.map(async (run) => {
      const id = await servers.database.newWallet();
      await run(id);
      return servers.database.debits(id);
    });
    expect(await Promise.all(debits)).toEqual([0, 1].slice(0, emitters.length));
  });

  describe('a listener with two keys', () => {
    async function startBoth() {
      const done = gate();
      const work = jest.fn(done.open);
      @Injectable()
      class Fees {
        @OnEvent('debited')
        @Locked(['a', 'b'])
        async both() {
          work();
        }
      }
      const started = await start({ imports: [EventEmitterModule.forRoot()], providers: [Fees] });
      return { ...started, emit: () => started.app.get(EventEmitter2).emit('debited'), work, done };
    }

    it('takes neither while it waits for the commit', async () => {
      const { locks, emit, done } = await startBoth();
      await db.transaction(async () => {
        await locks.withLock('b', () => {});
        emit();
        await aWhile();
        expect((await locks.inspect('a')).holders).toEqual([]);
      });
      await done;
    });

    it('does not join the second if the transaction takes it meanwhile', async () => {
      const { locks, emit, work, done } = await startBoth();
      const first = await locks.acquire('a');
      await db.transaction(async () => {
        emit();
        await aWhile();
        await locks.withLock('b', () => {});
        await first.release();
        await aWhile();
        expect(work).not.toHaveBeenCalled();
      });
      await done;
    });
  });

  it("@nestjs/cqrs's event handlers and sagas wait for the commit", async () => {
    class Debited {
      constructor(readonly id: number) {}
    }
    class ChargeFee extends Debited {}
    const charge = jest.fn(separately);

    @EventsHandler(Debited)
    class Handler {
      @Locked('wallet:{0.id}')
      async handle({ id }: Debited) {
        await charge(id);
      }
    }
    @CommandHandler(ChargeFee)
    class Command {
      @Locked('wallet:{0.id}')
      async execute({ id }: ChargeFee) {
        await charge(id);
      }
    }
    class Sagas {
      @Saga()
      fee = (events: Observable<unknown>) =>
        events.pipe(
          ofType(Debited),
          map(({ id }) => new ChargeFee(id)),
        );
    }
    const { app, locks, id, key, debits } = await start({
      imports: [CqrsModule.forRoot()],
      providers: [Handler, Command, Sagas],
    });
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      await app.get(EventBus).publishAll([new Debited(id)]);
      await aWhile();
      expect(charge).not.toHaveBeenCalled();
    });
    await eventually(async () => expect(await debits()).toBe(3));
  });

  it('the log names a call that has joined a lock, if the transaction ends without it', async () => {
    const { locks, key } = await start();
    const [joined, mayEnd] = [gate(), gate()];
    let background: Promise<unknown>;
    await db.transaction(async () => {
      await locks.withLock(key, () => {});
      background = locks.withLock(key, () => (joined.open(), mayEnd), { label: 'receipt' });
      await joined;
    });
    await locks.inspect(key);
    mayEnd.open();
    await background;
    expect(logged(/receipt joined .* without waiting for it/)).toHaveLength(1);
  });

  if (!name.startsWith('typeorm-transactional')) return;

  it('a call that has joined the lock, and is not awaited, does not read during the COMMIT', async () => {
    const { locks, id, key, debits } = await start();
    const [joined, committing] = [gate(), gate()];
    const debitLater = async () => {
      joined.open();
      await committing;
      await db.debit(id);
    };
    let background: Promise<unknown>, committed: Promise<unknown>;
    await servers.database.withBarrier(async (reached) => {
      committed = db.transaction(async () => {
        await db.query(WAIT_AT_COMMIT);
        await locks.withLock(key, () => db.debit(id));
        background = locks.withLock(key, debitLater);
        await joined;
      });
      await reached(1);
      committing.open();
      await aWhile();
    });
    await Promise.all([committed, background]);
    expect(await debits()).toBe(2);
  });
});
