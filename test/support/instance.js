const { fork } = require('node:child_process');
const { supervise } = require('./orphans');
const { until } = require('./wait');

let lastBoot = Promise.resolve();

/**
 * Runs one boot at a time. Loading Nest takes a core for about half a second, and twenty such processes at once starve
 * the holders in every other test until their short leases end.
 */
function inTurn(boot) {
  const booted = lastBoot.then(boot);
  lastBoot = booted.catch(() => {});
  return booted;
}

/**
 * Starts an application instance: a process with a started `LockService` on `lockOptions`, from the build.
 * `clockOffset` shifts its `Date` by that many milliseconds. Without `lockOptions` it has no service.
 * It has loaded the `preload` modules, which a test must leave out if it has to patch them first.
 *
 * `run(task, ...args)` runs a function there, as `task({ locks, emit, sleep, now, load, clock }, ...args)`, and
 * gives its result. The function travels as text, so it sees nothing of the scope around it; `load` is
 * its `require`. What it reports with `emit(name, data)` arrives in `events` as `{ name, at, ...data }`.
 */
async function startInstance(lockOptions, { clockOffset = 0, preload = ['@nestjs/core', 'ioredis'] } = {}) {
  const instance = await inTurn(async () => {
    const started = startProcess(clockOffset);
    await started.run(({ load }, names) => names.forEach((name) => load(name)), preload);
    return started;
  });
  try {
    await instance.run((context, options) => options && context.open(options), lockOptions);
  } catch (error) {
    await instance.stop();
    throw error;
  }
  return instance;
}

function startProcess(clockOffset) {
  const child = fork(require.resolve('./instance-main'), [String(clockOffset)], {
    execArgv: [],
    serialization: 'advanced',
    stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
  });
  const control = supervise(child);
  const calls = new Map();
  let nextId = 0;

  const instance = {
    ...control,
    pid: child.pid,
    events: [],
    output: '',
    stop: () => control.kill(),
    /** Closes the IPC channel, after which only the instance's own handles keep it alive. */
    detach: () => child.disconnect(),
    run: (task, ...args) =>
      new Promise((resolve, reject) => {
        calls.set(++nextId, { resolve, reject });
        child.send({ id: nextId, source: String(task), args }, (error) => error && reject(error));
      }),
    /** The first event of that name, past or future. */
    event: (name) => until(() => instance.events.find((event) => event.name === name), `the event ${name}`),
  };

  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (instance.output += text));
  child.on('message', ({ id, event, value, error }) => {
    if (event) return void instance.events.push(event);
    if (error) calls.get(id).reject(Object.assign(new Error(), error));
    else calls.get(id).resolve(value);
    calls.delete(id);
  });
  child.on('close', (code, signal) => {
    const error = new Error(`The instance ended with ${code ?? signal}:\n${instance.output}`);
    for (const { reject } of calls.values()) reject(error);
  });
  return instance;
}

module.exports = { startInstance };
