// Sentry instruments Nest as it is loaded, so the application runs in two processes of its own.
import { Queue } from 'bullmq';
import request from 'supertest';
import { until, World } from '../../faults/harness';
import { eventually } from '../../nest/harness';
import { startInstance } from '../../support/instance';
import { host } from '../../support/network/ports';
import { soon } from '../../support/ticks';

const world = new World('single');
const users = ['ann', 'bob', 'cy', 'di'];
let redis, fleet: any[];

async function serve({ load, emit }, file: string, redis: object) {
  load('./typescript');
  load('@sentry/nestjs').init({
    dsn: 'http://key@127.0.0.1/1',
    tracesSampleRate: 1,
    transport: () => ({
      async send([, items]) {
        for (const [{ type }, item] of items)
          emit(`sentry ${type}`, { item: JSON.parse(JSON.stringify(item)) });
        return {};
      },
      flush: async () => true,
    }),
  });
  globalThis.shop = await load(file).startShop(redis, emit);
  return globalThis.shop.url;
}

beforeAll(async () => {
  redis = await world.start();
  async function start() {
    const instance = world.own(await startInstance(undefined, { preload: [] }));
    const url = await instance.run(serve, require.resolve('./sentry-app'), { host, port: redis.port });
    return Object.assign(instance, { url });
  }
  fleet = await Promise.all([start(), start()]);
}, 120_000);
afterAll(() => world.end());

const eventsOf = (name: string) =>
  fleet.flatMap(({ events }) => events.filter((event) => event.name === name));

/** Everything of one type that both instances have sent to Sentry so far. */
async function sent(type: string) {
  await Promise.all(fleet.map((each) => each.run(({ load }) => load('@sentry/nestjs').flush())));
  return eventsOf(`sentry ${type}`).flatMap(({ item }) => item.items ?? [item]);
}

/** Where Sentry says that the spans around a piece of work came from. */
async function originsAround(work: string): Promise<string[]> {
  const spans = await sent('span');
  const origins = [];
  let span = spans.find(({ name }) => name === `work of the ${work}`);
  while (span) {
    origins.push(span.attributes['sentry.origin'].value);
    span = spans.find(({ span_id }) => span_id === span.parent_span_id);
  }
  return origins;
}

const expectSpans = (work: string, ...origins: string[]) =>
  eventually(async () => expect(await originsAround(work)).toEqual(expect.arrayContaining(origins)));

async function expectOneAtATime(work: string, whose: string[]) {
  await until(() => eventsOf(work).length >= whose.length);
  const runs = eventsOf(work).sort((one, other) => one.from - other.from);
  expect(runs.map(({ who }) => who).sort()).toEqual(whose);
  expect(runs.filter((run, n) => n > 0 && run.from < runs[n - 1].to)).toEqual([]);
}

const TRACED = 'auto.function.nestjs.sentry_traced';

describe.each(['above', 'below'])("with Sentry's wrappers %s ours", (side) => {
  const post = (n: number, path: string) =>
    request(fleet[n % 2].url)
      .post(`/${side}/${path}`)
      .set('Authorization', users[n % 4])
      .then(({ text }) => text);
  const postAll = (kind: string) => Promise.all(users.map((user, n) => post(n, `${kind}/${user}`)));

  it('requests take turns, and each user gets their own result again', async () => {
    expect(await postAll('route')).toEqual(users);
    expect(await Promise.all(users.map((_, n) => post(n, 'route/again')))).toEqual(users);
    await expectOneAtATime(`route ${side}`, users);
    await expectSpans(`route ${side}`, TRACED, 'auto.http.nestjs');
  });

  it("a service's calls take turns", async () => {
    expect(await postAll('service')).toEqual(users);
    await expectOneAtATime(`service ${side}`, users);
    await expectSpans(`service ${side}`, TRACED);
  });

  it("a listener's events take turns", async () => {
    expect(await postAll('listener')).toEqual(users);
    await expectOneAtATime(`listener ${side}`, users);
    await expectSpans(`listener ${side}`, 'auto.event.nestjs');
  });

  it('a job whose lock is busy goes back to the queue, and runs once', async () => {
    const queue = new Queue(side, { connection: { host, port: redis.port } });
    world.defer(() => queue.close());
    const held = await (await world.service(redis)).acquire('customer:ann');
    const { id } = await queue.add('ann', {});
    await until(async () => (await queue.getJob(id)).attemptsStarted > 1, 'the job to come back');
    expect(eventsOf(`processor ${side}`)).toEqual([]);
    await held.release();
    await until(async () => (await queue.getJobState(id)) === 'completed', 'the job to complete');
    expect(await queue.getJob(id)).toMatchObject({ attemptsMade: 1, returnvalue: 'ann' });
    await expectOneAtATime(`processor ${side}`, ['ann']);
    await expectSpans(`processor ${side}`, TRACED, 'auto.queue.nestjs.bullmq');
  });
});

it('a tick runs once on either side of @Cron and @SentryCron, and checks in', async () => {
  const time = soon();
  await Promise.all(fleet.map((each) => each.run((_, time) => globalThis.shop.tick(time), time)));
  expect([eventsOf('cron above').length, eventsOf('cron below').length]).toEqual([1, 1]);
  const ends = (await sent('check_in')).filter(({ status }) => status !== 'in_progress');
  expect(ends.map(({ monitor_slug, status }) => `${monitor_slug} ${status}`).sort()).toEqual([
    'report-above ok',
    'report-above ok',
    'report-below ok',
  ]);
});

it('nothing was logged', () => expect(fleet.map(({ output }) => output)).toEqual(['', '']));
