import type { Connection } from './connection.js';
import type { Context } from './context.js';
import { Request, settling, standing } from './operations.js';
import { RECIPES } from './scripts/recipes.js';

/** The names on one server that match `pattern`, a page at a time. */
export async function* scan(
  connection: Connection,
  pattern: string,
  ...filter: string[]
): AsyncIterable<string[]> {
  let cursor = '0';
  do {
    const reply = await connection.call('scan', [cursor, 'MATCH', pattern, 'COUNT', 1000, ...filter]);
    let names: string[];
    [cursor, names] = reply as [string, string[]];
    yield names;
  } while (cursor !== '0');
}

/** Deletes what has expired, on a server where keys carry no expiry of their own. */
export async function sweep(context: Context, connection: Connection): Promise<void> {
  const { names, host } = context;
  const check = (name: string): Promise<unknown> =>
    new Promise<unknown>((done) => {
      const per = names.windowOf(name);
      if (per !== undefined)
        context.submit(new Request(RECIPES, name, `sweep ${per} 0 0`, '', standing, done));
      else if (names.keyOf(name)) context.submit(settling(name, () => done(undefined)));
      else done(undefined);
    });
  try {
    for await (const page of scan(connection, names.pattern(''))) await Promise.all(page.map(check));
  } catch (error) {
    if (!(error as Error).message.startsWith('NOPERM')) return;
    host.log.write(
      'warn',
      'sweep',
      'The Redis user may not SCAN, so expired lock keys stay until they are next used',
    );
  }
}
