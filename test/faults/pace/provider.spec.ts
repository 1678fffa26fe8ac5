// Two processes call one provider over HTTP. It has a file of its own, so that no other test holds its calls up.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { Provider } from '../../recipes/limits/provider';
import { host } from '../../support/network/ports';
import { scenario } from '../harness';

function prepare(context, url: string, terms) {
  const { locks, load, now, sleep } = context;
  const http = load('node:http');
  const agent = new http.Agent({ keepAlive: true });
  const get = (path) =>
    new Promise((resolve) => http.get(url + path, { agent }, (res) => res.resume().on('end', resolve)));
  context.calls = [];
  context.queue = (number: number) => {
    const work = async (turn) => {
      const at = now();
      await sleep((number * 3) % 7);
      await get(`/${number}`);
      await turn.settle({ tokens: 700 });
      return { at, number };
    };
    context.calls.push(locks.pace('llm', work, { ...terms, cost: { tokens: 1400 }, ttl: '30s' }));
  };
  return Promise.all(Array.from({ length: 8 }, () => get('/'))).then(() => {});
}

scenario(
  '500 calls get no 429, use over 90% of the tighter limit, and start in order',
  ['single'],
  async (world) => {
    const provider = new Provider(3000);
    const http = createServer(async ({ url }, response) => {
      if (url !== '/') response.statusCode = await provider.serve(Number(url.slice(1)), 700);
      response.end();
    });
    http.keepAliveTimeout = 90_000;
    await once(http.listen(0, host), 'listening');
    world.defer(() => http.close().closeAllConnections());
    const url = `http://${host}:${(http.address() as any).port}`;
    const server = await world.start();
    const locks = await world.service(server, { ttl: '30s' });
    const instances = await Promise.all([world.instance(server), world.instance(server)]);
    for (const instance of instances) await instance.run(prepare, url, provider.terms);

    // The gate is held while the queue forms, so that the order of arrival is known.
    const gate = await locks.acquire('pace:llm', { wait: '30s' });
    for (let number = 0; number < 500; number++) {
      await instances[number % 2].run(({ queue }, number) => queue(number), number);
      while ((await locks.inspect('pace:llm')).waiting <= number);
    }
    await gate.release();
    const starts = (
      await Promise.all(instances.map(({ run }) => run(({ calls }) => Promise.all(calls))))
    ).flat();

    expect(provider.refused).toBe(0);
    expect(provider.share).toBeGreaterThan(0.9);
    expect(starts.sort((one, other) => one.at - other.at).map(({ number }) => number)).toEqual([
      ...Array(500).keys(),
    ]);
    // On their way, calls can overtake only those that are running beside them.
    const moved = provider.served.map(({ number }, place) => place - number);
    expect(Math.min(...moved)).toBeGreaterThan(-8);
  },
);
