import { MikroOrmModule } from '@mikro-orm/nestjs';
import { EntityManager, EntitySchema, PostgreSqlDriver } from '@mikro-orm/postgresql';
import { id, runDebits, url } from './debits.js';

const Wallet = new EntitySchema<{ id: number; balance: number }>({
  name: 'Wallet',
  tableName: 'wallets',
  properties: { id: { type: 'integer', primary: true }, balance: { type: 'integer' } },
});

let hasFailedOnce = false;

const orm = MikroOrmModule.forRoot({ driver: PostgreSqlDriver, clientUrl: url, entities: [Wallet] });

void runDebits({ imports: [orm] }, async (underLock, app) => {
  const root = app.get(EntityManager);
  // After an error that was caught, PostgreSQL answers COMMIT with a rollback, for which version 7 has no event.
  // If the lock stayed, no debit would get it.
  if (!hasFailedOnce) {
    hasFailedOnce = true;
    await Promise.allSettled([
      root.transactional((em) => underLock(() => em.execute('SELECT 1 / 0').catch(() => {}))),
    ]);
  }
  await root.transactional((em) => underLock(async () => (await em.findOneOrFail(Wallet, id)).balance--));
});
