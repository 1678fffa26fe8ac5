// An interceptor times the work out, tries it again, or is slow to answer.
import { Readable } from 'node:stream';
import {
  ArgumentsHost,
  Catch,
  ClassSerializerInterceptor,
  Controller,
  ExecutionContext,
  NestInterceptor,
  Post,
  RequestTimeoutException,
  Res,
  SerializeOptions,
  UseFilters,
  UseInterceptors,
} from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { Idempotent, Locked } from 'nestjs-locked';
import { catchError, delayWhen, from, mergeMap, NEVER, race, retry, throwError } from 'rxjs';
import { eventually, gate, logged, platforms, send, startApp, useRedis } from '../harness';
import { storedResults } from './helpers';
import { during, holdWork, REPLAYED, runs, startApi, work, workStarted } from './work';

const redis = useRedis();
const KEY = 'pay:{ip}:{header.idempotency-key}';

/** How many handlers have got past their own sending. */
let finished: number;
/** When the outer interceptor gives up on the requests that have `x-impatient`. */
let timeUp: ReturnType<typeof gate>;
beforeEach(() => {
  finished = 0;
  timeUp = gate();
});

class Receipt {
  sum = 5;
  @Exclude() card = 'secret-card';
  _internal = 'internal';
}

const impatient = (context: ExecutionContext) => context.getArgByIndex(0).headers['x-impatient'];
const timedOut = () => throwError(() => new RequestTimeoutException());
const timeout: NestInterceptor = {
  intercept: (context, next) =>
    race(next.handle(), impatient(context) ? from(timeUp).pipe(mergeMap(timedOut)) : NEVER),
};
/** Gives up on the first try when time is up, and starts a second while that still runs. */
const hedge: NestInterceptor = {
  intercept: (_, next) => {
    let tries = 0;
    const patience = from(timeUp).pipe(mergeMap(() => (tries++ === 0 ? timedOut() : NEVER)));
    return race(next.handle(), patience).pipe(retry(1));
  },
};
const lateTimeout: NestInterceptor = {
  intercept: (context, next) => (impatient(context) ? next.handle().pipe(mergeMap(timedOut)) : next.handle()),
};

/** Writes an error down before it passes that on, and meanwhile time is up. */
const audit: NestInterceptor = {
  intercept: (_, next) =>
    next.handle().pipe(
      catchError(async (error) => {
        timeUp.open();
        await new Promise(setImmediate);
        throw error;
      }),
    ),
};

class Declined extends Error {}
@Catch(Declined)
class DeclinedFilter {
  catch(_: Declined, host: ArgumentsHost) {
    host.getArgByIndex(1).status(402).send('declined');
  }
}

@Controller()
@UseFilters(DeclinedFilter)
class Routes {
  @Post('below-500')
  @UseInterceptors(timeout)
  @Idempotent(KEY, { keepIf: ({ status }) => status < 500 })
  below500() {
    return work();
  }
  @Post('created')
  @UseInterceptors(timeout)
  @Idempotent(KEY, { keepIf: ({ status }) => status === 201 })
  created() {
    return work();
  }
  @Post('by-error')
  @UseInterceptors(timeout)
  @Idempotent(KEY, { keepIf: ({ error }) => !error || error instanceof Declined, types: [Declined] })
  byError() {
    return work();
  }
  @Post('audited')
  @UseInterceptors(timeout, audit)
  @Idempotent(KEY, { keepIf: ({ status }) => status < 500 })
  audited() {
    return work();
  }
  @Post('entity')
  @UseInterceptors(timeout, ClassSerializerInterceptor)
  @SerializeOptions({ excludePrefixes: ['_'] })
  @Idempotent(KEY)
  async entity() {
    await work();
    return new Receipt();
  }
  @Post('timeout')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  timeout() {
    return work();
  }
  @Post('late-timeout')
  @UseInterceptors(lateTimeout)
  @Idempotent(KEY)
  lateTimeout() {
    return work();
  }
  @Post('own')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async own(@Res() response) {
    const body = await work();
    await response.status(402).header('location', '/7').send(body);
    finished++;
  }
  @Post('own-raw')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async ownRaw(@Res() response) {
    const raw = response.raw ?? response;
    await work();
    raw.removeHeader('etag');
    raw.appendHeader('vary', 'origin').writeHead(202).write('run,');
    await new Promise((resolve) => raw.end('1', resolve));
    finished++;
  }
  @Post('answered')
  @UseInterceptors({
    intercept: (context, next) => (context.getArgByIndex(1).status(202).end(), next.handle()),
  })
  @Idempotent(KEY)
  async answered(@Res() response) {
    response.header('location', '/7').send(await work());
    finished++;
  }
  @Post('hedged')
  @UseInterceptors(hedge)
  @Locked('{ip}', { limit: 2 })
  @Idempotent(KEY)
  hedged() {
    return work();
  }
  @Post('unanswered')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(delayWhen(() => timeUp)) })
  @Idempotent(KEY)
  unanswered() {
    return work();
  }
  @Post('own-unanswered')
  @Idempotent(KEY)
  async ownUnanswered(@Res() response) {
    const body = await work();
    void timeUp.then(() => response.status(201).send(body));
  }
  @Post('retried')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(retry(1)) })
  @Locked('{ip}')
  @Idempotent(KEY)
  retried() {
    return work();
  }
  @Post('passthrough')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async passthrough(@Res({ passthrough: true }) response) {
    const body = await work();
    response.status(402).header('location', '/7').header('set-cookie', 'session=ann');
    return body;
  }
}

describe.each(platforms)('@Idempotent on %s', (platform) => {
  const instance = () => startApi({ platform, lock: redis.options, controllers: [Routes] });
  const start = async () => [await instance(), await instance()];

  it.each([
    ['/timeout', '{"run":1}'],
    ['/entity', '{"sum":5}'],
  ])('after an outer timeout on %s, a retry waits for the work and gets its value', async (path, text) => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post(path).set('x-impatient', 'yes').expect(408));
    await workStarted();
    timeUp.open();
    await first;
    const retry = send(b.post(path).expect(201, text).expect(REPLAYED, 'true'));
    finish.open();
    await retry;
    expect(runs).toBe(1);
    expect(String(await storedResults(redis.server))).not.toContain('secret');
  });

  it.each([
    ['/below-500', 'a decline that a filter makes a 402', new Declined(), 410, 1],
    ['/created', 'a success', undefined, 410, 1],
    ['/by-error', 'a decline', new Declined(), 402, 1],
    ['/by-error', 'a failure', new Error('The bank is away'), 201, 2],
  ])(
    'after an outer timeout on %s, `keepIf` does not judge %s by a status that was never sent',
    async (path, _, error, status, allRuns) => {
      const [a, b] = await start();
      const finish = gate();
      during(() => runs === 1 && finish.then(() => error && Promise.reject(error)));
      const first = send(a.post(path).set('x-impatient', 'yes').expect(408));
      await workStarted();
      timeUp.open();
      await first;
      finish.open();
      await b.post(path).expect(status);
      expect(runs).toBe(allRuns);
    },
  );

  it('a timeout that follows a decline is not remembered as its answer', async () => {
    const [a, b] = await start();
    during(() => Promise.reject(new Declined()));
    await a.post('/audited').set('x-impatient', 'yes').expect(408);
    await b.post('/audited').expect(410);
    expect([runs, logged(/audited is not kept.*keepIf/).length]).toEqual([1, 1]);
  });

  it('after a timeout, the value of a handler that sets its own status is not replayed as a 201', async () => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post('/passthrough').set('x-impatient', 'yes').expect(408));
    await workStarted();
    timeUp.open();
    await first;
    finish.open();
    await b.post('/passthrough').expect(410);
    expect(runs).toBe(1);
  });

  it("after an interceptor's error that follows the work, as from a commit, a retry gets 410", async () => {
    const [a, b] = await start();
    await a.post('/late-timeout').set('x-impatient', 'yes').expect(408);
    await b.post('/late-timeout').expect(410, /RESULT_NOT_KEPT/);
    expect(runs).toBe(1);
  });

  it("an interceptor's second try still has the request", async () => {
    const { post } = await instance();
    during(() => runs === 1 && Promise.reject(new RequestTimeoutException()));
    await post('/retried').expect(201, '{"run":2}');
    await post('/retried').expect(201, '{"run":2}').expect(REPLAYED, 'true');
  });

  it('a second try that starts while the first still runs has the request, and gets its result', async () => {
    const { post, reaches } = await instance();
    const finish = holdWork();
    const answer = send(post('/hedged'));
    await workStarted();
    timeUp.open();
    await Promise.race([answer, reaches('127.0.0.1', 2)]);
    finish.open();
    expect(await answer).toMatchObject({ status: 201, text: '{"run":1}' });
    await post('/hedged').expect(201, '{"run":1}');
    expect(runs).toBe(1);
  });

  it('when a handler has sent nothing 5 s after its work, the lock is freed and duplicates get 410', async () => {
    const [a, b] = await start();
    const first = send(a.post('/own-unanswered').expect(201));
    await workStarted();
    await b.post('/own-unanswered').expect(410, /RESULT_NOT_KEPT/);
    await eventually(async () => expect(await Readable.from(a.locks.list()).toArray()).toEqual([]));
    timeUp.open();
    await first;
    expect(runs).toBe(1);
  });

  it('a duplicate waits for an interceptor that is slow to answer, as one that commits may be', async () => {
    const [a, b] = await start();
    const first = send(a.post('/unanswered').expect(201));
    await workStarted();
    const duplicate = send(b.post('/unanswered').expect(201).expect(REPLAYED, 'true'));
    await eventually(async () =>
      expect(await Readable.from(a.locks.list()).toArray()).toMatchObject([{ waiting: 1 }]),
    );
    timeUp.open();
    expect((await duplicate).text).toBe((await first).text);
  });

  it.each(['/own', '/own-raw'])('%s, which sends after a timeout, runs once and to its end', async (path) => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post(path).set('x-impatient', 'yes').expect(408));
    await workStarted();
    timeUp.open();
    await first;
    finish.open();
    await b.post(path).expect(410, /RESULT_NOT_KEPT/);
    expect([runs, finished]).toEqual([1, 1]);
  });
});

it('a handler that starts just after something else has answered runs to its end', async () => {
  const { http } = await startApp({ controllers: [Routes] });
  await http.post('/answered').set('Idempotency-Key', 'k').expect(202);
  await eventually(() => expect(finished).toBe(1));
});
