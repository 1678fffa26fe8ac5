// A listener that is queuing for a lock when a savepoint is rolled back.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { LockBusyError } from 'nestjs-locked';
import { eventually, failureOf, gate } from '../nest/harness';
import { rollBack, stackNames, useServers } from './support/harness';

const { useStack } = useServers();

describe.each(stackNames.filter((name) => /typeorm|cls/.test(name)))('with %s', (name) => {
  const { db, start } = useStack(name);

  /** The key is busy until `outcome` is called. */
  async function startListener() {
    @Injectable()
    class Listener {
      @OnEvent('paid')
      async onPaid(work: () => Promise<unknown>) {
        await work();
      }
    }
    const { app, locks, key } = await start({
      imports: [EventEmitterModule.forRoot()],
      providers: [Listener],
    });
    const holder = await locks.acquire(key);
    let call: Promise<unknown>;
    return {
      locks,
      emit: (work: () => Promise<unknown>) => app.get(EventEmitter2).emit('paid', work),
      queue: () => (call = locks.withLock(key, () => 'ran').catch((error) => error)),
      failOnceQueued: () =>
        eventually(async () => expect((await locks.inspect(key)).waiting).toBe(1)).then(rollBack),
      outcome: () => holder.release().then(() => call),
    };
  }

  it("runs if the savepoint is its emitter's", async () => {
    const { emit, queue, failOnceQueued, outcome } = await startListener();
    const inSavepoint = gate();
    await db.transaction(async () => {
      emit(() => inSavepoint.then(queue));
      await nextTurn();
      await failureOf(db.ormSavepoint(() => (inSavepoint.open(), failOnceQueued())));
    });
    expect(await outcome()).toBe('ran');
  });

  it('is refused if the savepoint is its own', async () => {
    const { locks, emit, queue, failOnceQueued, outcome } = await startListener();
    const committed = gate();
    const failing = () => db.ormSavepoint(() => Promise.all([queue(), failOnceQueued()]));
    await locks.withLock('emitter', async () => {
      emit(() => db.transaction(() => failureOf(failing())).then(committed.open));
      await committed;
    });
    expect(await outcome()).toBeInstanceOf(LockBusyError);
  });
});
