// Arguments: a key, and a topology's `lockOptions` as JSON or null for the memory store. It must end by itself.
const { Logger } = require('@nestjs/common');
const { LockService, MemoryLockStore } = require('nestjs-locked');
const { toModuleOptions } = require('../support/servers');
const { useEverything } = require('./use-everything');

async function main(key, lockOptions) {
  Logger.overrideLogger(false);
  const locks = new LockService(
    lockOptions ? toModuleOptions(lockOptions).options : { store: new MemoryLockStore() },
  );
  await useEverything(locks, key, Boolean(lockOptions?.quorum));
  if (lockOptions) {
    await locks.acquire(`${key}handed`, { ttl: '1h', renew: false });
    await locks.close();
  }
  console.log('done');
}

main(process.argv[2], JSON.parse(process.argv[3]));
