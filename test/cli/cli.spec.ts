import { hostname } from 'node:os';
import { Injectable } from '@nestjs/common';
import { Locked } from 'nestjs-locked';
import { afterTest, eventually, failureOf, gate, startContext, useRedis } from '../nest/harness';
import { host, reservePort } from '../support/network/ports';
import { startCluster, startQuorum, startSentinel, toModuleOptions } from '../support/servers';
import { run } from '../recovery/command-line';

const redis = useRedis();

const cli = (...args: string[]) =>
  run([...args, '--url', redis.server.url, '--prefix', redis.options.prefix]);
const json = async (...args: string[]) => JSON.parse((await cli(...args, '--json')).out);
const cells = (table: string) =>
  table
    .trimEnd()
    .split('\n')
    .map((line) => line.split(/ {2,}/));

describe('nestjs-locked', () => {
  // It tries a dead server for 5 s, so that run goes on beside the other tests.
  let dead: ReturnType<typeof run>;
  beforeAll(async () => {
    const { port, release } = await reservePort();
    dead = run(['ls', '--url', `redis://:secret@${host}:${port}`]).finally(release);
  });
  afterAll(() => dead);

  it("lists each job's last start, outcome and runner, and when the next is due", async () => {
    const { locks } = await startContext({ lock: redis.options });
    await locks.runOnce('digest', () => {}, { per: '1d' });
    const [table, data] = await Promise.all([cli('jobs'), json('jobs', 'dig')]);
    const job = await locks.inspectJob('digest');
    expect(cells(table.out)).toEqual([
      ['JOB', 'LAST START', 'OUTCOME', 'TOOK', 'RUNNER', 'NEXT'],
      [
        'digest',
        new Date(job.startedAt).toISOString(),
        'succeeded',
        expect.stringMatching(/s$/),
        job.owner,
        'in 24h',
      ],
    ]);
    expect(data).toEqual([job]);
  });

  it('shows what a limited key has used, and its block', async () => {
    const { locks } = await startContext({ lock: redis.options });
    for (let call = 0; call < 3; call++)
      await locks.rateLimit('login:[a]', { limit: 2, per: '890s', blockFor: '2h' });
    await locks.rateLimit('login:[a]:other', { limit: 2, per: '1m' });
    expect(cells((await cli('show', 'login:[a]')).out)).toEqual([
      ['Key', 'login:[a]'],
      [''],
      ['Limit', 'per 890s'],
      ['', 'used', '2'],
      ['', 'some free in', '15m'],
      ['', 'blocked for', '2h'],
    ]);
  });

  it('shows what a paced key has used, who waits, and its pause', async () => {
    const { locks, reaches } = await startContext({ lock: redis.options });
    const [finish, paused, cancel] = [gate(), gate(), new AbortController()];
    const options = { limits: { tokens: { limit: 900, per: '1h' } }, cost: { tokens: 400 }, concurrency: 2 };
    const work = ({ pause }) =>
      pause('3h')
        .then(paused.open)
        .then(() => finish);
    const calls = [locks.pace('llm', work, { ...options, weight: 2 })];
    await paused;
    for (const label of ['second', 'third'])
      calls.push(failureOf(locks.pace('llm', work, { ...options, label, signal: cancel.signal })));
    await reaches('pace:llm', 1, 1);
    const [{ out }, data] = await Promise.all([cli('show', 'llm'), json('show', 'llm')]);
    expect(out).toMatch(
      /Places in use +2\nWaiters +2\nPaused for +3h\n\nLimit +tokens, per 1h\n +used +400\n/,
    );
    expect(out).toMatch(/Waiter 1 +second.*Waiter 2 +third/s);
    expect(data).toMatchObject({ windows: [{ name: 'tokens', used: 400 }], paced: { waiting: 2 } });
    cancel.abort();
    finish.open();
    await Promise.all(calls);
  });

  it('lists and shows holders, their age, time left and waiters, and never sends KEYS', async () => {
    const { locks, reaches } = await startContext({ lock: { ...redis.options, ttl: '1h' } });
    await using order = await locks.acquire('order:7');
    await using reader = await locks.acquire('catalog', { mode: 'read' });
    await using secondReader = await locks.acquire('catalog', { mode: 'read' });
    void locks.withLock('order:7', async () => {}, { wait: Infinity }).catch(() => {});
    await locks.rateLimit('sms', { limit: 1, per: '1h' });
    await reaches('order:7', 1, 1);

    const owner = `${hostname()}:${process.pid}`;
    const row = (key: string, { id }, waiting: number) => [
      key,
      'acquire',
      owner,
      id,
      expect.stringMatching(/^\d+m?s$/),
      expect.stringMatching(/^(60m|1h)$/),
      String(waiting),
    ];
    const head = ['KEY', 'LABEL', 'HOLDER', 'ID', 'AGE', 'TIME LEFT', 'WAITERS'];
    expect(cells((await cli('ls')).out)).toEqual([
      head,
      row('order:7', order, 1),
      row('catalog', reader, 0),
      row('catalog', secondReader, 0),
    ]);
    const state = { key: 'order:7', waiting: 1, holders: [{ id: order.id, owner, token: order.token }] };
    expect(await json('show', 'order:7')).toMatchObject(state);
    expect(await json('ls', 'order:')).toMatchObject([state]);
    expect(await redis.server.info('commandstats')).not.toHaveProperty('cmdstat_keys');
  });

  it('says so when nothing is held', async () => {
    expect(await cli('ls')).toEqual({ code: 0, out: 'No locks are in use.\n', err: '' });
    expect(await json('ls')).toEqual([]);
    expect(await cli('show', 'order:7')).toMatchObject({ code: 0, out: expect.stringContaining('is free') });
    expect(await cli('release', 'order:7')).toMatchObject({
      code: 1,
      out: expect.stringContaining('No holder'),
    });
  });

  it("shows a stuck lock's method, meta and waiters, and after a release that it is forced", async () => {
    @Injectable()
    class Orders {
      @Locked('order:{0}', { ttl: '1m', wait: Infinity })
      async pay(_id: number, work?: Promise<void>) {
        await work;
      }
    }
    let requestId = 0;
    const lock = { ...redis.options, meta: () => ({ requestId: ++requestId }) };
    const { app, reaches } = await startContext({ lock, providers: [Orders] });
    const stuck = gate();
    const calls = Promise.allSettled(Array.from({ length: 13 }, () => app.get(Orders).pay(7, stuck)));
    await reaches('order:7', 1, 12);
    const who = `Orders\\.pay on ${hostname()}:${process.pid}\\n +id .*\\n +meta +`;

    const before = (await cli('show', 'order:7')).out;
    expect(before).toMatch(new RegExp(`^Holder +${who}{"requestId":1}\\n +held for .*\\n +time left `, 'm'));
    expect(before).toMatch(new RegExp(`^Waiter 1 +${who}{"requestId":2}$`, 'm'));
    expect(before).toMatch(/^Waiters +12, of which the first 10 are shown$[^]*^Waiter 10 /m);
    expect(before).not.toMatch(/forced|Waiter 11/);

    expect(await cli('release', 'order:7')).toMatchObject({ code: 0 });
    for (const { out } of await Promise.all([cli('show', 'order:7'), cli('ls')]))
      expect(out).toContain('forced');
    stuck.open();
    await calls;
  });

  it("hints at the right key for a name in Redis or a job's key, and releases no guess", async () => {
    const { locks } = await startContext({ lock: redis.options });
    await using held = await locks.acquire('order:7');
    const running = async () => (await cli('show', 'digest')).out;
    const [shown, released, other, job] = await Promise.all([
      cli('show', 'test:order:7'),
      cli('release', 'test:order:7'),
      cli('show', 'test:order:8'),
      locks.runOnce('digest', running, { per: '1d' }),
    ]);
    const hint = expect.stringContaining('Did you mean "order:7"');
    expect([shown, released]).toMatchObject([{ out: hint }, { code: 1, out: hint }]);
    expect(other.out).toBe('"test:order:8" is free.\n');
    expect(job).toMatchObject({ value: expect.stringContaining('Did you mean "run-once:digest"') });
    expect((await locks.inspect(held.key)).holders).toMatchObject([{ forced: false }]);
  });

  it('tells the holder on release, and passes the lock on only when it leaves', async () => {
    const { locks, reaches } = await startContext({ lock: { ...redis.options, ttl: '20s' } });
    const leave = gate();
    let signal: AbortSignal;
    const holder = failureOf(locks.withLock('job', (lock) => ((signal = lock.signal), leave)));
    const next = locks.withLock('job', async () => 'next', { wait: Infinity });
    await reaches('job', 1, 1);
    expect(await json('release', 'job')).toEqual({ key: 'job', released: true });
    await eventually(() => expect(signal.aborted).toBe(true));
    await reaches('job', 1, 1);
    leave.open();
    expect([await holder, await next]).toMatchObject([{ code: 'LOCK_LOST' }, 'next']);
  });

  it('keeps control characters in a key, a label and meta from the terminal, and reads REDIS_URL', async () => {
    const key = 'a\u001b[2J\r\n\u007f\u009b\u202e\u{e0041}é';
    const { locks } = await startContext({ lock: { redis: redis.server.url, meta: () => ({ [key]: key }) } });
    await using held = await locks.acquire(key, { label: key });
    const commands = [
      ['ls'],
      ['ls', '--json'],
      ['show', key],
      ['show', `${key}?`],
      ['show', `lock:${key}`],
      ['ls', `${key}?`],
      [key],
    ];
    const results = await Promise.all(
      commands.map((args) => run(args, { REDIS_URL: ` ${redis.server.url}\n` })),
    );
    for (const { out, err } of results) {
      expect(out + err).toContain('[2J');
      expect((out + err).replaceAll('\n', '')).not.toMatch(/[\p{Cc}\p{Cf}]/u);
    }
    expect(cells(results[0].out)).toHaveLength(2);
    expect(JSON.parse(results[1].out)).toMatchObject([
      { key: held.key, holders: [{ label: key, meta: { [key]: key } }] },
    ]);
    expect(results[2].out.match(/\[2J/g)).toHaveLength(4);
  });

  it('explains its use, and names what is wrong with a command line', async () => {
    const help = await run(['--help']);
    expect(help).toMatchObject({
      code: 0,
      out: expect.stringMatching(/ls.*show.*release.*--url.*--prefix.*--json/s),
    });
    const wrong = await Promise.all([
      cli('lss'),
      cli('show'),
      cli('release', 'a', 'b'),
      cli('ls', '--jsno'),
      run(['ls']),
      cli('release', 'a', '--watch'),
    ]);
    expect(wrong).toMatchObject(
      [/lss/, /one key/, /one key/, /--jsno/, /REDIS_URL/, /--watch/].map((cause) => ({
        code: 1,
        out: '',
        err: expect.stringMatching(cause),
      })),
    );
  });

  it('fails on a wrong password and on a dead server, with the cause and without the password', async () => {
    await redis.server.client.acl('SETUSER', 'operator', 'on', '>right');
    const wrong = await run(['ls', '--url', redis.server.url.replace('//', '//operator:secret@')]);
    expect([wrong, await dead]).toEqual([
      { code: 1, out: '', err: expect.stringMatching(/password/i) },
      { code: 1, out: '', err: expect.stringMatching(/ECONNREFUSED/) },
    ]);
    expect(wrong.err + (await dead).err).not.toMatch(/secret|\n +at /);
  });

  it('finds the locks of a Cluster from one node, of a primary from its Sentinels, and of a quorum', async () => {
    async function listed(starting: Promise<any>, flags: (topology: any) => string[]) {
      const topology = await starting;
      afterTest(() => topology.stop());
      const { options, disconnect } = toModuleOptions(topology.lockOptions);
      afterTest(disconnect);
      const { locks } = await startContext({ lock: { ...options, wait: '30s' } });
      await using held = await locks.acquire([...'abcdefghij']);
      const { out, err } = await run(['ls', '--json', ...flags(topology)]);
      expect(err).toBe('');
      expect(JSON.parse(out).map(({ key }) => key)).toEqual(held.keys);
    }
    const urls = (servers) => servers.flatMap(({ url }) => ['--url', url]);
    await Promise.all([
      listed(startCluster({ replicas: 0 }), ({ servers }) => urls([servers[0]])),
      listed(startSentinel(), ({ sentinels, lockOptions }) => [
        ...urls(sentinels),
        '--sentinel',
        lockOptions.redis.name,
      ]),
      listed(startQuorum({ size: 3 }), ({ servers }) => urls(servers)),
    ]);
  });
});
