// Each way in which an application opens transactions, behind one interface. Every one has a second data source.
import 'reflect-metadata';
import { AsyncLocalStorage } from 'node:async_hooks';
import { INestApplicationContext, ModuleMetadata } from '@nestjs/common';
import { LockService } from 'nestjs-locked';
import { Pool, PoolClient } from 'pg';

/** How a transaction stands to one that is open around it. Only typeorm-transactional's stacks have the last two. */
export type Nesting =
  'joined' | 'savepoint' | 'REQUIRES_NEW' | 'second data source' | 'SUPPORTS' | 'NOT_SUPPORTED';

export interface Stack extends Pick<ModuleMetadata, 'imports' | 'providers'> {
  /** Call it once the application has been created. */
  attach?(app: INestApplicationContext): void;
  Transactional(): MethodDecorator;
  transaction<T>(work: () => Promise<T>, nesting?: Nesting): Promise<T>;
  /** Runs in the present transaction of the first data source, if there is one. */
  query(sql: string): Promise<unknown>;
  /** Reads a wallet's balance and writes it back, less one. */
  debit(id: number): Promise<void>;
  /** Adds one of the ORM's event subscribers to the first data source. */
  subscribe?(subscriber: object): void;
  /** A savepoint that TypeORM makes by itself, without the transaction package. */
  ormSavepoint?<T>(work: () => Promise<T>): Promise<T>;
  close(): Promise<unknown>;
}

interface Connection {
  host: string;
  port: number;
  user: string;
  database: string;
}

const wallet = {
  name: 'Wallet',
  tableName: 'wallets',
  fields: { id: { type: 'integer', primary: true }, balance: { type: 'integer' } } as const,
};

/** Each package is loaded only by its own stack, so that a process has no more than its application would. */
async function dataSources({ user, ...connection }: Connection) {
  const { DataSource, EntitySchema } = await import('typeorm');
  const entities = [
    new EntitySchema({ name: wallet.name, tableName: wallet.tableName, columns: wallet.fields }),
  ];
  const open = () =>
    new DataSource({ type: 'postgres', ...connection, username: user, entities }).initialize();
  return Promise.all([open(), open()]);
}

async function debitWithTypeOrm(manager: import('typeorm').EntityManager, id: number) {
  const { balance } = await manager.findOneByOrFail<any>(wallet.name, { id });
  await manager.update(wallet.name, id, { balance: balance - 1 });
}

async function typeormTransactional(connection: Connection, options?: object): Promise<Stack> {
  const library = await import('typeorm-transactional');
  const { runInTransaction, Propagation } = library;
  library.initializeTransactionalContext(options);
  const [first, second] = await dataSources(connection);
  library.addTransactionalDataSource(first);
  library.addTransactionalDataSource({ name: 'second', dataSource: second });
  const ways = {
    joined: (work) => runInTransaction(work),
    // The package has no savepoints, so this one is TypeORM's.
    savepoint: (work) => first.manager.transaction(work),
    REQUIRES_NEW: (work) => runInTransaction(work, { propagation: Propagation.REQUIRES_NEW }),
    'second data source': (work) => runInTransaction(work, { connectionName: 'second' }),
    SUPPORTS: (work) => runInTransaction(work, { propagation: Propagation.SUPPORTS }),
    NOT_SUPPORTED: (work) => runInTransaction(work, { propagation: Propagation.NOT_SUPPORTED }),
  };
  return {
    providers: [{ provide: first.constructor, useValue: first }],
    Transactional: () => library.Transactional(),
    transaction: (work, nesting = 'joined') => ways[nesting](work) as any,
    query: (sql) => first.query(sql),
    debit: (id) => debitWithTypeOrm(first.manager, id),
    subscribe: (subscriber) => first.subscribers.unshift(subscriber),
    ormSavepoint: ways.savepoint,
    close: () => Promise.all([first.destroy(), second.destroy()]),
  };
}

async function clsTransactional(connection: Connection): Promise<Stack> {
  const { ClsModule } = await import('nestjs-cls');
  const { ClsPluginTransactional, Propagation, Transactional, TransactionHost } =
    await import('@nestjs-cls/transactional');
  const { TransactionalAdapterTypeOrm } = await import('@nestjs-cls/transactional-adapter-typeorm');
  const [first, second] = await dataSources(connection);
  const plugin = (useValue: unknown, connectionName?: string) =>
    new ClsPluginTransactional({
      connectionName,
      imports: [
        { module: class Database {}, providers: [{ provide: 'source', useValue }], exports: ['source'] },
      ],
      adapter: new TransactionalAdapterTypeOrm({ dataSourceToken: 'source' }),
    });
  const host = (name?: string) => TransactionHost.getInstance<any>(name);
  const ways = {
    joined: (work) => host().withTransaction(work),
    savepoint: (work) => host().withTransaction(Propagation.Nested, work),
    REQUIRES_NEW: (work) => host().withTransaction(Propagation.RequiresNew, work),
    'second data source': (work) => host('second').withTransaction(work),
  };
  return {
    imports: [ClsModule.forRoot({ plugins: [plugin(first), plugin(second, 'second')] })],
    Transactional: () => Transactional(),
    transaction: (work, nesting = 'joined') => ways[nesting](work) as any,
    query: (sql) => (host().tx as any).query(sql),
    debit: (id) => debitWithTypeOrm(host().tx as any, id),
    subscribe: (subscriber) => first.subscribers.unshift(subscriber),
    ormSavepoint: (work) => (host().tx as any).transaction(work),
    close: () => Promise.all([first.destroy(), second.destroy()]),
  };
}

async function mikroOrm({ database, ...connection }: Connection) {
  const { EntitySchema, MikroORM, Transactional, TransactionPropagation } = await import('@mikro-orm/core');
  const { PostgreSqlDriver } = await import('@mikro-orm/postgresql');
  function open(contextName: string) {
    const schema = {
      name: wallet.name,
      tableName: wallet.tableName,
      properties: structuredClone(wallet.fields),
    };
    const entities = [new EntitySchema<any>(schema)];
    return MikroORM.init({
      driver: PostgreSqlDriver,
      ...connection,
      dbName: database,
      entities,
      contextName,
    });
  }
  const [first, second] = [await open('default'), await open('second')];
  const ways = {
    joined: (work) => first.em.transactional(work, { propagation: TransactionPropagation.REQUIRED }),
    savepoint: (work) => first.em.transactional(work),
    REQUIRES_NEW: (work) =>
      first.em.transactional(work, { propagation: TransactionPropagation.REQUIRES_NEW }),
    'second data source': (work) => second.em.transactional(work),
  };
  const read = (id: number, options = {}) => first.em.findOneOrFail<any>(wallet.name, id, options);
  return {
    providers: [{ provide: MikroORM, useValue: first }],
    Transactional: () => Transactional({ context: () => first.em }) as MethodDecorator,
    transaction: (work, nesting = 'joined') => ways[nesting](work),
    query: (sql: string) => first.em.execute(sql),
    // The write is left to the flush, which MikroORM makes just before it commits.
    debit: async (id: number, options?: object) => void (await read(id, options)).balance--,
    read,
    subscribe: (subscriber) => first.em.getEventManager().registerSubscriber(subscriber),
    close: () => Promise.all([first.close(), second.close()]),
  };
}

/** Transactions by hand, which the library knows of only through `locks.transaction`. */
async function byHand(connection: Connection): Promise<Stack> {
  // Without a listener, a connection that PostgreSQL has ended would crash the process.
  const pool = new Pool(connection)
    .on('error', () => {})
    .on('connect', (client) => client.on('error', () => {}));
  const present = new AsyncLocalStorage<PoolClient>();
  let locks: LockService;
  const query = (sql: string) => (present.getStore() ?? pool).query(sql);

  async function between(client: PoolClient, [begin, commit, rollBack]: string[], work: () => Promise<any>) {
    await client.query(begin);
    try {
      const value = await work();
      await client.query(commit);
      return value;
    } catch (error) {
      await client.query(rollBack);
      throw error;
    }
  }
  async function begin(work: () => Promise<any>, isFirstSource = true) {
    const client = await pool.connect();
    const inside = isFirstSource ? () => present.run(client, work) : work;
    return between(client, ['BEGIN', 'COMMIT', 'ROLLBACK'], inside).finally(() => client.release());
  }
  const savepoint = ['SAVEPOINT point', 'RELEASE point', 'ROLLBACK TO point'];
  const ways = {
    joined: (work) => (present.getStore() ? work() : locks.transaction(() => begin(work))),
    savepoint: (work) => locks.transaction(() => between(present.getStore(), savepoint, work)),
    REQUIRES_NEW: (work) => locks.transaction(() => begin(work)),
    'second data source': (work) => locks.transaction(() => begin(work, false)),
  };
  return {
    attach: (app) => void (locks = app.get(LockService)),
    Transactional: () => (_prototype, _name, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = function (...args: unknown[]) {
        return ways.joined(() => method.apply(this, args));
      };
    },
    transaction: (work, nesting = 'joined') => ways[nesting](work),
    query,
    async debit(id) {
      const { rows } = await query(`SELECT balance FROM wallets WHERE id = ${id}`);
      await query(`UPDATE wallets SET balance = ${rows[0].balance - 1} WHERE id = ${id}`);
    },
    close: () => pool.end(),
  };
}

export const stacks: Record<string, (connection: Connection) => Promise<Stack>> = {
  '@nestjs-cls/transactional': clsTransactional,
  MikroORM: mikroOrm,
  'pg by hand': byHand,
  'typeorm-transactional on AsyncLocalStorage': (connection) =>
    typeormTransactional(connection, { storageDriver: 'AUTO' }),
  'typeorm-transactional on cls-hooked': typeormTransactional,
};
