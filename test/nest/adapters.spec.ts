// What the library takes from Nest and ioredis beyond their documented use. `npm run test:package` runs the same
// checks on every supported version.
import 'reflect-metadata';
import * as nest from '../../libs/lock/src/nest/nest-metadata';
import * as ioredis from '../../libs/lock/src/stores/redis/connection/ioredis';
import { checkIoredis, checkNestMetadata, checkResolversAndQueues } from '../support/adapter-checks';
import { useRedis } from './harness';

const redis = useRedis();

it('finds the metadata that Nest and its packages write', () => {
  expect(checkNestMetadata(nest, require)).toBeUndefined();
  expect(checkResolversAndQueues(nest, require)).toBeUndefined();
});

it('finds the members of ioredis that it uses', async () => {
  await expect(checkIoredis(ioredis, require, redis.server.port)).resolves.toBeUndefined();
});
