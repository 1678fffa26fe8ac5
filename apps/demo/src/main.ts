import { join } from 'node:path';
import { ConsoleLogger } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type { NestExpressApplication } from '@nestjs/platform-express';
import { DemoModule } from './demo.module';
import { readSettings } from './settings';

async function main(): Promise<void> {
  const settings = readSettings();
  // Locks in memory do not exclude other processes, so that store has to be asked for.
  if (!settings.redisUrl && !process.argv.includes('--memory')) {
    throw new Error('REDIS_URL is not set. Set it, or use `npm start`, which runs a Redis for you.');
  }

  const logger = new ConsoleLogger({ prefix: settings.instance, logLevels: ['warn'] });
  const app = await NestFactory.create<NestExpressApplication>(DemoModule.with(settings), {
    logger,
    abortOnError: false,
    forceCloseConnections: true,
  });
  app.useStaticAssets(join(__dirname, 'public'));
  app.enableShutdownHooks();
  await app.listen(settings.port, settings.host);
  logger.setLogLevels(['log']);

  if (process.send) process.send('listening');
  else logger.log(`Listening on ${await app.getUrl()}`, 'Demo');
}

// An instance that `npm start` forked must not outlive it.
process.once('disconnect', () => process.kill(process.pid));

main().catch((error: Error) => {
  console.error(`The demo could not start. ${error.message}`);
  process.exit(1);
});
