import { ApolloDriver } from '@nestjs/apollo';
import { GraphQLModule, Mutation, Resolver, Query } from '@nestjs/graphql';
import { createClient } from 'graphql-ws';
import { Locked, LockService, RateLimited } from 'nestjs-locked';
import WebSocket from 'ws';
import { afterTest, AppSpec, complaints, logged, startApp } from '../../nest/harness';

@Resolver()
class Shop {
  constructor(private readonly locks: LockService) {}

  @Query(() => String)
  @Locked('address:{ip}')
  async address() {
    return this.locks.current().key;
  }

  @Query(() => String)
  @Locked('tenant:{header.X-Tenant}')
  async tenant() {
    return this.locks.current().key;
  }

  @Mutation(() => String)
  @RateLimited('login:{ip}', { limit: 1, per: '1h' })
  async logIn() {
    return 'welcome';
  }
}

describe.each([
  ["Nest's own context", {}],
  [
    'a context that passes on the upgrade request',
    { context: ({ req, extra }) => ({ req: req ?? extra.request }) },
  ],
])('over graphql-ws, with %s', (_, options) => {
  async function start(spec: AppSpec = {}, onConnect?: (connection: any) => void) {
    const graphql = GraphQLModule.forRoot({
      driver: ApolloDriver,
      autoSchemaFile: true,
      playground: false,
      subscriptions: { 'graphql-ws': { onConnect } },
      ...options,
    });
    const { url, http } = await startApp({ imports: [graphql], providers: [Shop], ...spec });
    const answerOf = ({ data, errors }: any) =>
      errors ? (errors[0].extensions?.code ?? errors[0].message) : Object.values(data)[0];
    async function overSocket(query: string, headers = {}) {
      class WithHeaders extends WebSocket {
        constructor(address: string, protocol: string) {
          super(address, protocol, { headers });
        }
      }
      const client = createClient({
        url: `${url.replace('http', 'ws')}/graphql`,
        webSocketImpl: WithHeaders,
      });
      afterTest(() => client.dispose());
      return answerOf((await client.iterate({ query }).next()).value);
    }
    const overHttp = async (query: string) => answerOf((await http.post('/graphql').send({ query })).body);
    return { overSocket, overHttp };
  }

  it('{ip} and {header.x} are read from the upgrade request', async () => {
    const { overSocket } = await start();
    expect(await overSocket('{ address }')).toBe('address:127.0.0.1');
    const tenants = ['acme', 'zenith'].map((name) => overSocket('{ tenant }', { 'X-Tenant': name }));
    expect(await Promise.all(tenants)).toEqual(['tenant:acme', 'tenant:zenith']);
    expect([await overSocket('{ tenant }'), complaints()]).toEqual(['BAD_REQUEST', []]);
  });

  it.each([
    [true, 'address:192.0.2.1'],
    [false, 'address:127.0.0.1'],
  ])("{ip} follows Express's `trust proxy` setting of %s", async (trusted, key) => {
    const { overSocket } = await start({ setup: (app: any) => app.set('trust proxy', trusted) });
    expect(await overSocket('{ address }', { 'X-Forwarded-For': '192.0.2.1' })).toBe(key);
  });

  describe('on Fastify, whose `trustProxy` never sees the upgrade request', () => {
    const fastify: AppSpec = { platform: 'fastify', fastify: { trustProxy: true } };
    const forwarded = { 'X-Forwarded-For': '192.0.2.1' };

    it("{ip} is a direct client's address, and never a proxy's", async () => {
      const { overSocket } = await start(fastify);
      expect(await overSocket('{ address }')).toBe('address:127.0.0.1');
      expect(await overSocket('{ address }', forwarded)).toMatch(/trustProxy/);
      expect(logged(/trustProxy.*onConnect.*extra\.request\.ip/)).toHaveLength(1);
    });

    it('{ip} is what `onConnect` has set, as that message advises', async () => {
      const { overSocket } = await start(fastify, ({ extra: { request } }) => {
        request.ip = request.headers['x-forwarded-for'];
      });
      expect(await overSocket('{ address }', forwarded)).toBe('address:192.0.2.1');
    });
  });

  it('a client has one limit, over the socket and over HTTP', async () => {
    const { overSocket, overHttp } = await start();
    const answers = [];
    for (const call of [overSocket, overSocket, overHttp]) answers.push(await call('mutation { logIn }'));
    expect(answers).toEqual(['welcome', 'RATE_LIMITED', 'RATE_LIMITED']);
  });
});
