// `npm start`: runs two instances of the demo, and a Redis for them unless REDIS_URL names one.
import { fork, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { createInterface } from 'node:readline';
import { format } from 'node:url';
import { findRedis, installHint } from './lib/server-binaries.mjs';
import { buildDemo, buildLibrary, fail, installDependencies } from './setup.mjs';

const LOOPBACK = '127.0.0.1';
/** Longer than an instance's own shutdown, which lets locked work finish. */
const STOP_LIMIT_SECONDS = 5;
const parent = process.ppid;

await installDependencies();
buildLibrary();
buildDemo();

const { readSettings } = await import('../dist/apps/demo/settings.js');
const instances = [];
const servers = [];
let stopping = false;

await start().catch((error) => stop(1, error.message));

async function start() {
  const { host, port, redisUrl } = readSettings();
  await checkAddress(host, port);
  const redisProgram = redisUrl ? undefined : findRedis();
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => stop(0));
  // npm passes a signal only to the shell between it and this script, so watch for that shell to go.
  setInterval(() => process.ppid !== parent && stop(0), 250);

  const a = format({ protocol: 'http', hostname: host, port });
  if (redisUrl || redisProgram) {
    const REDIS_URL = redisUrl ?? (await startRedis(redisProgram));
    const PORT = await claimPort(LOOPBACK, 0);
    const b = `http://${LOOPBACK}:${PORT}`;
    await Promise.all([
      startInstance({ INSTANCE: 'A', REDIS_URL, PEER_URL: b }),
      startInstance({ INSTANCE: 'B', REDIS_URL, PEER_URL: a, HOST: LOOPBACK, PORT }),
    ]);
    console.log(
      `\nRedis       ${redisUrl ? 'from REDIS_URL' : REDIS_URL}\nInstance A  ${a}\nInstance B  ${b}`,
    );
  } else {
    await startInstance({ INSTANCE: 'A' }, ['--memory']);
    console.log(
      '\nNo Redis was found, so one instance runs on the memory store: its locks hold only in that process.',
    );
    console.log(`${installHint('redis')}\n\nInstance A  ${a}`);
  }
  console.log(`\nOpen ${a} or run: curl ${a}/testLock\nCtrl-C stops everything.`);
}

async function startInstance(env, args = []) {
  const main = new URL('../dist/apps/demo/main.js', import.meta.url);
  const instance = fork(main, args, { env: { ...process.env, ...env } });
  instances.push(instance);
  // Once they run, one instance may be stopped to watch the other take over.
  let listening = false;
  instance.once('exit', () => {
    if (!listening) stop(1);
    else if (!instances.some(isRunning)) stop(1, 'No instance is left.');
    else if (!stopping) console.error(`Instance ${env.INSTANCE} has stopped.`);
  });
  await once(instance, 'message');
  listening = true;
}

async function startRedis(program) {
  const port = await claimPort(LOOPBACK, 0);
  // Detached, so that on Ctrl-C it outlasts the instances, which release their locks first.
  // The subshell ends it when descriptor 3 closes, which happens even if this script is killed.
  const script = '(read -r _ <&3; kill -9 0) & exec "$@"';
  const args = ['-c', script, 'sh', program, '--bind', LOOPBACK, '--port', `${port}`, '--save', ''];
  const redis = spawn('/bin/sh', args, { detached: true, stdio: ['ignore', 'pipe', 'inherit', 'pipe'] });
  servers.push(redis);

  let lastLine = '';
  redis.once('exit', () => stop(1, `Redis has stopped. ${lastLine}`));
  await new Promise((resolve) => {
    createInterface(redis.stdout).on('line', (line) => {
      lastLine = line;
      if (line.includes('Ready to accept connections')) resolve();
    });
  });
  return `redis://${LOOPBACK}:${port}`;
}

async function checkAddress(host, port) {
  await claimPort(host, port).catch(({ code }) => {
    if (code === 'EADDRINUSE') fail(`Port ${port} is in use. Set PORT to another one.`);
    fail(`Cannot listen on HOST ${JSON.stringify(host)} and PORT ${port} (${code}).`);
  });
}

/** Listens for a moment, to learn that a port is free. Port 0 finds one. */
async function claimPort(host, port) {
  const server = createServer().listen(port, host);
  await once(server, 'listening');
  const claimed = server.address().port;
  await once(server.close(), 'close');
  return claimed;
}

async function stop(exitCode, message) {
  if (stopping) return;
  stopping = true;
  if (message) console.error(message);
  // A process that hangs never acts on SIGTERM, and an instance may be waiting for a Redis that hangs.
  const limit = setTimeout(() => {
    console.error(`An instance has not stopped in ${STOP_LIMIT_SECONDS} seconds, so it is being killed.`);
    void end(instances, 'SIGKILL');
  }, STOP_LIMIT_SECONDS * 1000);
  await end(instances, 'SIGTERM');
  clearTimeout(limit);
  // The demo's own Redis has nothing to save.
  await end(servers, 'SIGKILL');
  process.exit(exitCode);
}

function end(children, signal) {
  return Promise.all(children.filter(isRunning).map((child) => child.kill(signal) && once(child, 'exit')));
}

function isRunning(child) {
  return child.exitCode === null && child.signalCode === null;
}
