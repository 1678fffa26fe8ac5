// MongoDB's driver runs a transaction's work again after a write conflict. It needs no server until the first query.
import { ClsPluginTransactional, Propagation, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterMongoDB } from '@nestjs-cls/transactional-adapter-mongodb';
import { MongoClient, MongoServerError } from 'mongodb';
import { ClsModule } from 'nestjs-cls';
import { ResultNotKeptError } from 'nestjs-locked';
import { afterTest, failureOf, startApp } from '../nest/harness';
import { host, reservePort } from '../support/network/ports';

async function start() {
  const { port, release } = await reservePort();
  const useValue = new MongoClient(`mongodb://${host}:${port}`);
  afterTest(release);
  afterTest(() => useValue.close());
  const plugin = new ClsPluginTransactional({
    imports: [{ module: class Database {}, providers: [{ provide: 'mongo', useValue }], exports: ['mongo'] }],
    adapter: new TransactionalAdapterMongoDB({ mongoClientToken: 'mongo' }),
  });
  const { app, locks } = await startApp({ imports: [ClsModule.forRoot({ plugins: [plugin] })] });
  return { transactions: app.get(TransactionHost), locks };
}

it("the second try of a transaction keeps its locks, and the first one's are released", async () => {
  const { transactions, locks } = await start();
  const held = () =>
    Promise.all(['try:1', 'try:2'].map(async (key) => (await locks.inspect(key)).holders.length));
  let tries = 0;

  const beforeCommit = await transactions.withTransaction(async () => {
    await locks.withLock(`try:${++tries}`, () => {});
    if (tries === 1) throw new MongoServerError({ code: 112, errorLabels: ['TransientTransactionError'] });
    return held();
  });

  expect(beforeCommit).toEqual([0, 1]);
  expect(await held()).toEqual([0, 0]);
});

it("a nested transaction commits by itself, so 'rerun' does not repeat it after the outer one has failed", async () => {
  const { transactions, locks } = await start();
  const pay = () => locks.idempotent('pay', () => 'paid', { onRollback: 'rerun' });

  await failureOf(
    transactions.withTransaction(async () => {
      await transactions.withTransaction(Propagation.Nested, pay);
      throw new Error('The order was refused');
    }),
  );

  expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
});
