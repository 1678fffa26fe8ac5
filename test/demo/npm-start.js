const { execFileSync, spawn } = require('node:child_process');
const path = require('node:path');
const { afterExit } = require('../support/orphans');
const { reservePort } = require('../support/network/ports');

const checkout = path.join(__dirname, '../..');

/**
 * Runs what `npm start` runs, in its own process group as a terminal would, on a free port unless `env` says
 * otherwise. It runs in `cwd`, by default this folder, so that the developer's own .env is not read.
 * With `shell`, `pid` is a shell that waits for it, as under npm.
 */
async function npmStart({ env = {}, cwd = __dirname, root = checkout, shell = false } = {}) {
  const { port, release } = await reservePort();
  const command = [process.execPath, path.join(root, 'scripts/start.mjs')];
  if (shell) command.unshift('sh', '-c', '"$@"; exit', 'sh');
  const child = spawn(command[0], command.slice(1), {
    cwd,
    env: { ...process.env, PORT: String(port), HOST: '', REDIS_URL: '', PEER_URL: '', ...env },
    detached: true,
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  const callOff = afterExit('kill', String(child.pid));
  const demo = {
    pid: child.pid,
    output: '',
    exited: new Promise((resolve) => child.once('close', (code, signal) => resolve(code ?? signal))).finally(
      () => {
        callOff();
        release();
      },
    ),
    /** The instances' URLs, once they listen. */
    ready: () =>
      Promise.race([
        announced.then(() => [...demo.output.matchAll(/^Instance \w +(http\S+)/gm)].map((match) => match[1])),
        demo.exited.then((code) => Promise.reject(new Error(`The demo ended with ${code}:\n${demo.output}`))),
      ]),
    ctrlC() {
      if (child.exitCode === null && child.signalCode === null) process.kill(-child.pid, 'SIGINT');
      return demo.exited;
    },
  };
  const announced = new Promise((resolve) => {
    for (const stream of [child.stdout, child.stderr]) {
      stream.on('data', (text) => (demo.output += text).includes('Ctrl-C stops everything') && resolve());
    }
  });
  return demo;
}

/** The processes that are running, zombies left out. */
function processes() {
  return execFileSync('ps', ['-A', '-o', 'pid=,ppid=,stat=,args='], { encoding: 'utf8' })
    .trim()
    .split('\n')
    .map((line) => line.trim().split(/\s+/))
    .filter(([, , state]) => !state.startsWith('Z'))
    .map(([pid, parent, , ...words]) => ({
      pid: Number(pid),
      parent: Number(parent),
      command: words.join(' '),
    }));
}

function descendantsOf(pid, all = processes()) {
  return all
    .filter(({ parent }) => parent === pid)
    .flatMap((child) => [child, ...descendantsOf(child.pid, all)]);
}

const survivorsOf = (earlier) => processes().filter(({ pid }) => earlier.some((other) => other.pid === pid));

/** The id of the Redis that this demo started. */
const redisOf = (demo) =>
  descendantsOf(demo.pid).find(({ command }) => /^\S*(redis|valkey)-server /.test(command)).pid;

/** The id of the instance at this address. */
const instanceAt = async (url) => (await (await fetch(`${url}/jobs`)).json()).pid;

/** Freezes a process, and gives a function that lets it go on if it still exists. */
function freeze(pid) {
  const callOff = afterExit('kill', '-CONT', String(pid));
  process.kill(pid, 'SIGSTOP');
  return () => {
    if (survivorsOf([{ pid }]).length > 0) process.kill(pid, 'SIGCONT');
    callOff();
  };
}

module.exports = { checkout, descendantsOf, freeze, instanceAt, npmStart, redisOf, survivorsOf };
