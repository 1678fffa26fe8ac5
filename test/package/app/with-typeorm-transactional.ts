import { DataSource } from 'typeorm';
import {
  addTransactionalDataSource,
  initializeTransactionalContext,
  runInTransaction,
} from 'typeorm-transactional';
import { debitWith, runDebits, url } from './debits.js';

async function main() {
  initializeTransactionalContext();
  const db = await addTransactionalDataSource(new DataSource({ type: 'postgres', url })).initialize();
  await runDebits({}, (underLock) =>
    runInTransaction(() => underLock(() => debitWith((sql) => db.query(sql)))),
  );
  await db.destroy();
}

void main();
