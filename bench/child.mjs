// The runner's handle on a process that is measured.
import { fork } from 'node:child_process';
import { once } from 'node:events';

/** Starts `workers/<file>.mjs`. `call(name, argument)` runs one of the functions that it serves. */
export function startWorker(file, env = {}) {
  const child = fork(new URL(`workers/${file}.mjs`, import.meta.url), {
    env: { ...process.env, ...env },
    execArgv: ['--expose-gc'],
    serialization: 'advanced',
    // Standard output is for the tables alone.
    stdio: ['ignore', 2, 2, 'ipc'],
  });
  const exited = once(child, 'exit');
  const reply = () =>
    Promise.race([
      once(child, 'message').then(([value]) => value),
      exited.then(([code, signal]) => {
        throw new Error(`The ${file} worker ended (${signal ?? code})`);
      }),
    ]);
  const ready = reply();
  return {
    async call(name, argument) {
      await ready;
      child.send({ name, argument });
      return reply();
    },
    async stop() {
      child.kill('SIGKILL');
      await exited;
    },
  };
}

export const callAll = (workers, name, argument) =>
  Promise.all(workers.map((worker) => worker.call(name, argument)));
