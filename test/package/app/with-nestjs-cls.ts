import { ClsPluginTransactional, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { ClsModule } from 'nestjs-cls';
import { DataSource } from 'typeorm';
import { debitWith, runDebits, url } from './debits.js';

async function main() {
  const db = await new DataSource({ type: 'postgres', url }).initialize();
  const plugin = new ClsPluginTransactional({
    imports: [{ module: class Database {}, providers: [{ provide: 'db', useValue: db }], exports: ['db'] }],
    adapter: new TransactionalAdapterTypeOrm({ dataSourceToken: 'db' }),
  });
  await runDebits({ imports: [ClsModule.forRoot({ plugins: [plugin] })] }, (underLock, app) => {
    const host = app.get<TransactionHost<TransactionalAdapterTypeOrm>>(TransactionHost);
    return host.withTransaction(() => underLock(() => debitWith((sql) => host.tx.query(sql))));
  });
  await db.destroy();
}

void main();
