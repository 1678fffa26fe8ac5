// Its fourth argument says who opens the transactions: @nestjs-cls/transactional, or the program by hand.
import { ClsPluginTransactional, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterPrisma } from '@nestjs-cls/transactional-adapter-prisma';
import { PrismaPg } from '@prisma/adapter-pg';
import { ClsModule } from 'nestjs-cls';
import { LockService } from 'nestjs-locked';
import { id, runDebits, url } from './debits.js';
import { Prisma, PrismaClient } from './generated/client.js';

const prisma = new PrismaClient({
  adapter: new PrismaPg({ connectionString: url }),
  transactionOptions: { maxWait: 60_000, timeout: 60_000 },
});

async function debit(tx: Prisma.TransactionClient) {
  const { balance } = await tx.wallet.findUniqueOrThrow({ where: { id } });
  await tx.wallet.update({ where: { id }, data: { balance: balance - 1 } });
}

function byHand() {
  return runDebits({}, (underLock, app) =>
    app.get(LockService).transaction(() => prisma.$transaction((tx) => underLock(() => debit(tx)))),
  );
}

function withCls() {
  const plugin = new ClsPluginTransactional({
    imports: [
      { module: class Database {}, providers: [{ provide: 'db', useValue: prisma }], exports: ['db'] },
    ],
    adapter: new TransactionalAdapterPrisma({ prismaInjectionToken: 'db' }),
  });
  return runDebits({ imports: [ClsModule.forRoot({ plugins: [plugin] })] }, (underLock, app) => {
    const host = app.get<TransactionHost<TransactionalAdapterPrisma<PrismaClient>>>(TransactionHost);
    return host.withTransaction(() => underLock(() => debit(host.tx)));
  });
}

void (process.argv[5] === 'by hand' ? byHand() : withCls()).then(() => prisma.$disconnect());
