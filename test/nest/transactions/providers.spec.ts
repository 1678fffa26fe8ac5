// The packages are found among the providers by their shape, which a test's fake has too.
import { DataSource } from 'typeorm';
import { startApp } from '../harness';

it("a fake of TypeORM's data source does not stop start-up", async () => {
  class Fake {
    createEntityManager() {}
    createQueryRunner() {}
  }
  const { locks } = await startApp({ providers: [{ provide: DataSource, useClass: Fake }] });
  expect(await locks.withLock('order:7', () => 'ran')).toBe('ran');
});
