const { execFile, execFileSync, spawn } = require('node:child_process');
const fs = require('node:fs');
const { tmpdir } = require('node:os');
const path = require('node:path');
const { promisify } = require('node:util');
const { afterExit, supervise } = require('../orphans');
const { host, reservePort } = require('../network/ports');

const DEBIAN = '/usr/lib/postgresql';

/** Debian keeps the server's programs off PATH. */
function findPrograms() {
  const versions = fs.existsSync(DEBIAN) ? fs.readdirSync(DEBIAN).sort((one, other) => other - one) : [];
  const folders = [
    ...versions.map((each) => `${DEBIAN}/${each}/bin`),
    ...process.env.PATH.split(path.delimiter),
  ];
  const found = folders.find((folder) => fs.existsSync(path.join(folder, 'initdb')));
  if (!found) throw new Error('This needs PostgreSQL. Install it with `sudo apt-get install postgresql`.');
  return found;
}

/** PostgreSQL refuses to run as root. */
function owner() {
  const id = (flag) => Number(execFileSync('id', [flag, 'nobody'], { encoding: 'utf8' }));
  return process.getuid() === 0 ? { uid: id('-u'), gid: id('-g') } : undefined;
}

/** Starts a new server on a free loopback port. A client finds it by `connection`, or by the variables in `env`. */
async function startPostgres() {
  const programs = findPrograms();
  const dir = fs.mkdtempSync(path.join(tmpdir(), 'nestjs-locked-'));
  const keepFolder = afterExit('rm', '-rf', dir);
  const user = owner();
  if (user) fs.chownSync(dir, user.uid, user.gid);
  const options = { ...user, cwd: dir, env: { ...process.env, LC_ALL: 'C' } };
  const setUp = ['-D', 'data', '-U', 'postgres', '--auth=trust', '--no-sync'];
  await promisify(execFile)(path.join(programs, 'initdb'), setUp, options);

  const { port, release } = await reservePort();
  const args = ['-D', 'data', '-h', host, '-p', String(port), '-k', '', '-F'];
  const child = spawn(path.join(programs, 'postgres'), args, {
    ...options,
    stdio: ['ignore', 'ignore', 'pipe'],
  });
  const control = supervise(child);
  await new Promise((resolve, reject) => {
    let log = '';
    child.stderr.on('data', (text) => (log += text).includes('ready to accept connections') && resolve());
    void control.exited.then((code) => reject(new Error(`postgres ended with ${code}:\n${log}`)));
  });
  return {
    connection: { host, port, user: 'postgres', database: 'postgres' },
    env: {
      PGHOST: host,
      PGPORT: String(port),
      PGUSER: 'postgres',
      PGDATABASE: 'postgres',
      PGSSLMODE: 'disable',
    },
    async stop() {
      await control.kill('SIGQUIT');
      fs.rmSync(dir, { recursive: true, force: true });
      keepFolder();
      release();
    },
  };
}

module.exports = { startPostgres };
