import { afterTest, eventually, startContext, useRedis } from '../nest/harness';
import { startProxy } from '../support/network/proxy';
import { launch, main } from '../recovery/command-line';

const redis = useRedis();

function watch(flags: string[] = [], { url = redis.server.url, node = [] } = {}) {
  const args = [...node, main, 'ls', '--watch', '--url', url, '--prefix', redis.options.prefix, ...flags];
  const watching = launch(process.execPath, args);
  afterTest(() => (watching.child.kill('SIGKILL'), watching.ended));
  /** Resolves when what it prints from now on matches. */
  const shows = (pattern: RegExp) => {
    const from = watching.printed.out.length;
    return eventually(() => expect(watching.printed.out.slice(from)).toMatch(pattern), 30_000);
  };
  return { ...watching, shows };
}

describe('nestjs-locked ls --watch', () => {
  it('follows the locks with the longest queue first, in plain text off a terminal, and ends on Ctrl-C', async () => {
    const { locks } = await startContext({ lock: redis.options });
    const { shows, child, ended } = watch();
    await shows(/No locks are in use/);
    await using held = await locks.acquire(['a', 'b']);
    await shows(/^a .* 0\nb .* 0$/m);
    void locks.withLock(held.keys[1], () => {}, { wait: Infinity }).catch(() => {});
    await shows(/^b .* 1\na .* 0$/m);

    child.kill('SIGINT');
    const { out, err } = await ended;
    expect([child.signalCode, err]).toEqual(['SIGINT', '']);
    expect(out.replaceAll('\n', '')).not.toMatch(/\p{Cc}/u);
  });

  it('says that Redis is away, whether it refuses or is silent, and goes on when it is back', async () => {
    const { locks } = await startContext({ lock: redis.options });
    await using held = await locks.acquire('order:7');
    await Promise.all(
      ['refuse', 'blackhole'].map(async (fault) => {
        const proxy = await startProxy(redis.server);
        afterTest(() => proxy.stop());
        const { shows } = watch([], { url: proxy.url });
        await shows(/order:7/);
        proxy[fault]();
        await shows(/Still trying/);
        proxy.heal();
        await shows(new RegExp(held.id));
      }),
    );
  });

  it('prints a line of JSON for each look, and ends when its reader has gone', async () => {
    const { shows, child, ended } = watch(['--json']);
    await shows(/^\[\]\n\[\]\n/);
    child.stdout.destroy();
    expect(await ended).toMatchObject({ code: 0, err: '' });
  });

  it('redraws a terminal, and keeps to its height', async () => {
    const { locks } = await startContext({ lock: redis.options });
    await using held = await locks.acquire([...'abcdefghij']);
    const terminal = 'data:text/javascript,Object.assign(process.stdout, { isTTY: true, rows: 8 })';
    const { shows, printed } = watch([], { node: ['--import', terminal] });
    await shows(/more[^]*more/);

    const lines = printed.out.split('\u001b[H')[1].trimEnd().split('\n');
    expect(lines).toHaveLength(7);
    expect(lines.slice(2, 6).map((line) => line[0])).toEqual(held.keys.slice(0, 4));
    expect(lines[6]).toMatch(/^and 6 more/);
  });
});
