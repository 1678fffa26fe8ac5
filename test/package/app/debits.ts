// What the programs for each transaction package share. Their arguments are the URLs of Redis and PostgreSQL, and a wallet.
import 'reflect-metadata';
import { INestApplicationContext, ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { LockModule, LockService } from 'nestjs-locked';

const [redis, databaseUrl, wallet] = process.argv.slice(2);
export const url = databaseUrl;
export const id = Number(wallet);

/** Runs `debit` under the wallet's lock. */
type UnderLock = (debit: () => Promise<unknown>) => Promise<unknown>;

/**
 * Runs 100 transactions from four clients. No decorator of ours is involved, so the lock lasts until the commit
 * only if the library has found the package.
 */
export async function runDebits(
  { imports = [], providers }: ModuleMetadata,
  transaction: (underLock: UnderLock, app: INestApplicationContext) => Promise<unknown>,
) {
  const root = {
    module: class App {},
    imports: [...imports, LockModule.forRoot({ redis, wait: '1m' })],
    providers,
  };
  const app = await NestFactory.createApplicationContext(root, { logger: ['warn', 'error'] });
  const underLock: UnderLock = (debit) => app.get(LockService).withLock(`wallet:${id}`, debit);
  async function client() {
    for (let times = 0; times < 25; times++) await transaction(underLock, app);
  }
  await Promise.all([client(), client(), client(), client()]);
  await app.close();
}

export async function debitWith(query: (sql: string) => Promise<{ balance: number }[]>) {
  const [{ balance }] = await query(`SELECT balance FROM wallets WHERE id = ${id}`);
  await query(`UPDATE wallets SET balance = ${balance - 1} WHERE id = ${id}`);
}
