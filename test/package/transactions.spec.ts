// The transaction packages are optional, so the installed library has to find the application's own copy of each.
import { rmSync } from 'node:fs';
import { devDependencies } from '../../package.json';
import { World } from '../faults/harness';
import { Database, startDatabase } from '../postgres/support/database';
import { createProject, pack, run, scratchFolder } from './projects';

const folder = scratchFolder();
const world = new World('single');
let library: string, database: Database, redis;

beforeAll(async () => {
  [{ tarball: library }, database, redis] = await Promise.all([
    pack(folder),
    startDatabase(world),
    world.start(),
  ]);
});
afterAll(async () => {
  await world.end();
  rmSync(folder, { recursive: true });
});

function argumentsFor(program: string, wallet: number) {
  const { host, port, user, database: name } = database.connection;
  return [`${program}.js`, redis.url, `postgresql://${user}@${host}:${port}/${name}`, String(wallet)];
}

/** Two processes of the program debit one wallet 100 times each. Gives the debits that were lost, and any log. */
async function debit({ dir, node }, program: string, ...more: string[]) {
  const id = await database.newWallet();
  const args = [...argumentsFor(program, id), ...more];
  const logs = await Promise.all([run(dir, node, ...args), run(dir, node, ...args)]);
  return { lost: 200 - (await database.debits(id)), log: logs.join('') };
}

const NONE = { lost: 0, log: '' };
const asInOurTests = (...names: string[]) =>
  Object.fromEntries(names.map((name) => [name, devDependencies[name]]));
const cls = asInOurTests('nestjs-cls', '@nestjs-cls/transactional');
const present = {
  ...cls,
  ...asInOurTests('@nestjs-cls/transactional-adapter-typeorm', 'typeorm', 'typeorm-transactional', 'pg'),
  ...asInOurTests('@mikro-orm/core', '@mikro-orm/postgresql', 'reflect-metadata', 'rxjs'),
  '@mikro-orm/nestjs': '6',
};
const newest = {
  ...present,
  typeorm: '1',
  '@mikro-orm/core': '7',
  '@mikro-orm/postgresql': '7',
  '@mikro-orm/nestjs': '7',
};

it.concurrent.each([
  { installer: 'pnpm', type: 'commonjs', majors: 'TypeORM 0.3 and MikroORM 6', nest: 11, extra: present },
  { installer: 'pnpm', type: 'module', majors: 'TypeORM 0.3 and MikroORM 6', nest: 11, extra: present },
  {
    installer: 'npm',
    type: 'commonjs',
    majors: 'TypeORM 1 and MikroORM 7',
    nest: 11,
    node: 24,
    extra: newest,
  },
  { installer: 'npm', type: 'module', majors: 'TypeORM 1 and MikroORM 7', nest: 12, node: 24, extra: newest },
])('no package loses a debit when installed by $installer, as $type, with $majors', async (versions) => {
  const programs = ['with-typeorm-transactional', 'with-nestjs-cls', 'with-mikro-orm'];
  const files = ['debits', ...programs].map((name) => `${name}.ts`);
  const project = await createProject(folder, { library, ioredis: 5, files, ...versions });
  const results = [];
  for (const program of programs) results.push({ program, ...(await debit(project, program)) });
  expect(results).toEqual(programs.map((program) => ({ program, ...NONE })));
});

it.concurrent(
  "with no transaction package, TypeORM's silent rollback is not replayed as a success",
  async () => {
    const extra = { ...asInOurTests('pg'), typeorm: '1' };
    const files = ['with-typeorm-alone.ts'];
    const project = { library, nest: 11, ioredis: 5, node: 24, type: 'commonjs', extra, files };
    const { dir, node } = await createProject(folder, project);
    const output = await run(dir, node, ...argumentsFor('with-typeorm-alone', await database.newWallet()));
    expect(output.trim()).toBe('paid RESULT_NOT_KEPT');
  },
);

it.concurrent('Prisma loses no debit, through @nestjs-cls/transactional or by hand', async () => {
  const prisma = { prisma: '7', '@prisma/client': '7', '@prisma/adapter-pg': '7' };
  const extra = { ...cls, ...prisma, '@nestjs-cls/transactional-adapter-prisma': '1' };
  // Only migrations use the schema engine. With a path for it, Prisma downloads nothing.
  const offline = ['PRISMA_SCHEMA_ENGINE_BINARY=/usr/bin/false', 'CHECKPOINT_DISABLE=1'];
  const generate = (dir: string) => run(dir, 'env', ...offline, 'npx', '--no', 'prisma', 'generate');
  const files = ['debits.ts', 'with-prisma.ts', 'schema.prisma'];
  const project = await createProject(folder, {
    library,
    nest: 11,
    ioredis: 5,
    node: 24,
    type: 'module',
    extra,
    files,
    generate,
  });
  expect([await debit(project, 'with-prisma'), await debit(project, 'with-prisma', 'by hand')]).toEqual([
    NONE,
    NONE,
  ]);
});
