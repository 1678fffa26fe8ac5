// Everything a fresh clone needs before it can run. It runs before `npm ci`, so it imports only Node's own modules.
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { findRedis, findValkey, installHint } from './lib/server-binaries.mjs';

export const root = fileURLToPath(new URL('..', import.meta.url));

/**
 * Installs dependencies, builds the library, and sets REDIS_SERVER and, where Valkey can be had, VALKEY_SERVER.
 * Ends the process with a message when there is no Redis.
 */
export async function prepare() {
  // The servers may have to be unpacked, which goes on while npm installs.
  const installed = installDependencies();
  const redis = findRedis();
  const valkey = redis && findValkey();
  await installed;
  if (!redis) fail(`This needs Redis 7 or later, and none was found. ${installHint('redis')}`);
  process.env.REDIS_SERVER = redis;
  if (valkey) process.env.VALKEY_SERVER = valkey;
  buildLibrary();
}

export async function installDependencies() {
  if (dependenciesMatchLockfile()) return;
  console.log('Installing dependencies...');
  // Without --ignore-scripts, `prepare` would build the library a second time.
  const command = 'npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error';
  const [code] = await once(spawn(command, { cwd: root, stdio: 'inherit', shell: true }), 'exit');
  if (code !== 0) fail('`npm ci` failed.');
}

export function buildLibrary() {
  if (isNewer('dist/esm/package.json', ['libs', 'tsconfig.json', 'scripts/build.mjs'])) return;
  console.log('Building the library...');
  if (runNode('scripts/build.mjs') !== 0) fail('The library did not build.');
}

export function buildDemo() {
  const inputs = ['apps', 'nest-cli.json', 'dist/esm/package.json'];
  if (isNewer('dist/apps/demo/main.js', inputs)) return;
  console.log('Building the demo...');
  if (runNode('node_modules/@nestjs/cli/bin/nest.js', 'build') !== 0) fail('The demo did not build.');
}

/** Runs a script from the repository's root and gives its exit code. */
export function runNode(...args) {
  return spawnSync(process.execPath, args, { cwd: root, stdio: 'inherit' }).status ?? 1;
}

export function fail(message) {
  console.error(message);
  process.exit(1);
}

function dependenciesMatchLockfile() {
  const record = 'node_modules/.package-lock.json';
  if (!existsSync(join(root, record))) return false;
  const packagesIn = (file) => JSON.parse(readFileSync(join(root, file), 'utf8')).packages;
  const installed = packagesIn(record);
  return Object.entries(packagesIn('package-lock.json')).every(
    ([path, wanted]) => path === '' || wanted.optional || installed[path]?.version === wanted.version,
  );
}

function isNewer(output, inputs) {
  const built = statSync(join(root, output), { throwIfNoEntry: false });
  return built !== undefined && inputs.every((input) => lastChange(join(root, input)) < built.mtimeMs);
}

function lastChange(path) {
  const stats = statSync(path);
  const children = stats.isDirectory() ? readdirSync(path) : [];
  return Math.max(stats.mtimeMs, ...children.map((name) => lastChange(join(path, name))));
}
