import { LockService, MemoryLockStore } from 'nestjs-locked';

let locks: LockService;
beforeEach(() => void (locks = new LockService({ store: new MemoryLockStore() })));
afterEach(() => locks.close());

it('transactions side by side in an outer one each take a key twice, and never between the two of the other', async () => {
  const order = [];
  const twice = (name: string) =>
    locks.transaction(async () => {
      for (const time of [1, 2])
        await locks.withLock('wallet', () => order.push(name + time), { wait: '2s' });
    });
  await locks.transaction(() => Promise.all([twice('a'), twice('b')]));
  expect(order).toEqual(['a1', 'a2', 'b1', 'b2']);
  expect((await locks.inspect('wallet')).holders).toEqual([]);
});
