const { spawn } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const { Redis } = require('ioredis');
const { supervise } = require('../orphans');
const { host, reservePort } = require('../network/ports');
const { startSentinel } = require('./sentinel');
const { until } = require('../wait');

/** A server is up if most Sentinels name it. `use_backend` decides only for new connections, and closes no old one. */
function followingSentinels({ servers, sentinels, lockOptions }, port) {
  const backends = servers.map(
    (server, index) => `
backend named_${index}
  option tcp-check
  tcp-check send SENTINEL\\ GET-MASTER-ADDR-BY-NAME\\ ${lockOptions.redis.name}\\r\\n
  tcp-check expect string \\r\\n${server.peerPort}\\r\\n
${sentinels.map((each, number) => `  server s${number} ${host}:${each.port} check`).join('\n')}
backend redis_${index}
  server redis ${host}:${server.port}`,
  );
  const choices = servers.map((_, index) => `  use_backend redis_${index} if { nbsrv(named_${index}) ge 2 }`);
  return `frontend redis\n  bind ${host}:${port}\n${choices.join('\n')}\n${backends.join('\n')}`;
}

/**
 * A server is up if it calls itself a primary. For some seconds after a planned failover two do, and the first in the
 * list gets every new connection. That is the replica here, so the address moves while the old primary still answers.
 */
function askingServers({ servers }, port) {
  return `listen redis
  bind ${host}:${port}
  balance first
  option tcp-check
  tcp-check send INFO\\ replication\\r\\n
  tcp-check expect string role:master
${servers
  .toReversed()
  .map((server, index) => `  server r${index} ${host}:${server.port} check`)
  .join('\n')}`;
}

const DEFAULTS = `global
  maxconn 1000
  nbthread 1
defaults
  mode tcp
  timeout connect 1s
  timeout client 1m
  timeout server 1m
  timeout check 1s
  default-server inter 200ms fall 1 rise 1
`;

async function answersAsPrimary(port) {
  const client = new Redis({ host, port, retryStrategy: null }).on('error', () => {});
  return client
    .info('replication')
    .then((text) => text.includes('role:master'))
    .finally(() => client.disconnect());
}

/**
 * Debian's HAProxy, as the one address of a Sentinel group. Takes the options of `startSentinel`, and `asks`: whether
 * HAProxy finds the primary by asking the `'sentinels'` (the default) or the `'servers'`.
 */
async function startHaproxy({ asks = 'sentinels', ...options } = {}) {
  const [group, { port, release }] = await Promise.all([startSentinel(options), reservePort()]);
  const file = path.join(group.sentinels[0].dir, 'haproxy.cfg');
  const routing = asks === 'sentinels' ? followingSentinels : askingServers;
  fs.writeFileSync(file, `${DEFAULTS}${routing(group, port)}\n`);
  // Debian puts it in /usr/sbin, which only root has on its PATH.
  const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` };
  const child = spawn('haproxy', ['-db', '-f', file], { env, stdio: ['ignore', 'ignore', 'pipe'] });
  const control = supervise(child);
  let log = '';
  child.stderr.on('data', (text) => (log += text));
  async function stop() {
    await control.kill();
    release();
    await group.stop();
  }

  // HAProxy counts every server as up until its first check has failed.
  const serving = until(async () => log.includes('is DOWN') && answersAsPrimary(port), 'HAProxy to serve');
  const ended = await Promise.race([serving.then(() => undefined, String), control.exited]);
  if (ended !== undefined) {
    await stop();
    throw new Error(`HAProxy did not start (${ended}). On Debian: apt-get install haproxy\n${log}`);
  }
  const url = `redis://${host}:${port}`;
  return { ...group, endpoint: { host, port, url }, lockOptions: { redis: url }, stop };
}

module.exports = { startHaproxy };
