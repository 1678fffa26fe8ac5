// Pays twice with work whose COMMIT PostgreSQL turns into a rollback, and prints both answers.
import { NestFactory } from '@nestjs/core';
import { LockError, LockModule, LockService } from 'nestjs-locked';
import { DataSource } from 'typeorm';

async function main() {
  const [redis, url, wallet] = process.argv.slice(2);
  const db = await new DataSource({ type: 'postgres', url }).initialize();
  const root = {
    module: class App {},
    imports: [LockModule.forRoot({ redis })],
    providers: [{ provide: DataSource, useValue: db }],
  };
  const app = await NestFactory.createApplicationContext(root, { logger: false });
  const work = () =>
    db.transaction(async (tx) => {
      await tx.query('UPDATE wallets SET balance = balance - 1 WHERE id = $1', [wallet]);
      return tx.query('SELECT 1 / 0').catch(() => 'paid');
    });
  const pay = () => app.get(LockService).idempotent(`pay:${wallet}`, work);
  console.log(await pay(), await pay().catch((error: LockError) => error.code));
  await app.close();
  await db.destroy();
}

void main();
