// A Nest application that has all three transaction packages, and opens no transaction. It needs no database.
import { createRequire } from 'node:module';
import { ourLibrary } from '../contenders.mjs';

const require = createRequire(import.meta.url);

/** Gives its `withLock`. */
export async function withTransactionPackages(redis) {
  require('reflect-metadata');
  const { NestFactory } = require('@nestjs/core');
  const { ClsModule } = require('nestjs-cls');
  const { ClsPluginTransactional, NoOpTransactionalAdapter } = require('@nestjs-cls/transactional');
  const { MikroORM } = require('@mikro-orm/postgresql');
  require('typeorm-transactional').initializeTransactionalContext();
  const { LockModule, LockService } = ourLibrary();

  const adapter = new NoOpTransactionalAdapter({ tx: {}, disableWarning: true });
  const orm = MikroORM.initSync({ dbName: 'none', entities: [], discovery: { warnWhenNoEntities: false } });
  const root = {
    module: class Application {},
    imports: [
      ClsModule.forRoot({ plugins: [new ClsPluginTransactional({ adapter })] }),
      LockModule.forRoot({ redis }),
    ],
    providers: [{ provide: MikroORM, useValue: orm }],
  };
  const locks = (await NestFactory.createApplicationContext(root, { logger: ['error'] })).get(LockService);
  return (key, work) => locks.withLock(key, work);
}
