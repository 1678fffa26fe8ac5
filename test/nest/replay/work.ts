// The work of the routes under test, which counts its runs.
import { eventually, gate, startApp, type AppSpec } from '../harness';

export const REPLAYED = 'idempotent-replayed';

export let runs: number;
let step: () => unknown;
beforeEach(() => {
  runs = 0;
  step = () => {};
});

export async function work() {
  const run = ++runs;
  await step();
  return { run };
}

/** Has every later run call `next` and wait for it. */
export function during(next: () => unknown) {
  step = next;
}

export const workStarted = () => eventually(() => expect(runs).toBe(1));

/** Holds the work until the gate that it gives is opened. */
export function holdWork() {
  const finish = gate();
  during(() => finish);
  return finish;
}

/** An application whose `post` sends an idempotency key, unless that is `null`, and the given headers. */
export async function startApi(spec: AppSpec, headers = {}) {
  const started = await startApp(spec);
  const call = (method: string, path: string, key: string | null = 'k') =>
    started.http[method](path).set({ ...headers, ...(key !== null && { 'Idempotency-Key': key }) });
  return { ...started, call, post: (path: string, key?: string | null) => call('post', path, key) };
}
