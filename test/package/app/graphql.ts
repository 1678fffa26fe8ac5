// A user's GraphQL application, in which order 7 is always busy.
import 'reflect-metadata';
import { ApolloDriver } from '@nestjs/apollo';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Args, GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { Locked, LockModule, LockService, MemoryLockStore, RateLimited } from 'nestjs-locked';

@Resolver()
class OrdersResolver {
  @Query(() => String)
  @Locked('order:{payload.id}', { wait: 0 })
  async pay(@Args('id') id: number) {
    return `paid ${id}`;
  }

  @Query(() => String)
  @RateLimited('sms:{ip}', { limit: 1, per: '1h' })
  async sms() {
    return 'sent';
  }
}

@Module({
  imports: [
    LockModule.forRoot({ store: new MemoryLockStore() }),
    GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true }),
  ],
  providers: [OrdersResolver],
})
class AppModule {}

async function main() {
  const app = await NestFactory.create(AppModule, { logger: ['warn', 'error'] });
  await app.listen(0, '127.0.0.1');
  await app.get(LockService).acquire('order:7');
  process.send!(await app.getUrl());
}

void main();
