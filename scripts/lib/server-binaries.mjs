// Finds a Redis and a Valkey server to run: named by the environment, on PATH, or unpacked from Debian's packages.
import { spawnSync } from 'node:child_process';
import { unpackDebianServer } from './debian.mjs';

export function findRedis() {
  return named('REDIS_SERVER') ?? ['redis-server', 'valkey-server'].find(isUsable) ?? unpacked('redis');
}

export function findValkey() {
  return named('VALKEY_SERVER') ?? ['valkey-server'].find(isUsable) ?? unpacked('valkey');
}

export function installHint(name) {
  const command =
    process.platform === 'darwin' ? `brew install ${name}` : `sudo apt-get install ${name}-server`;
  const where = process.platform === 'win32' ? ' inside WSL' : '';
  return `Install it${where} with \`${command}\`, or set ${name.toUpperCase()}_SERVER to the program's path.`;
}

function named(variable) {
  const program = process.env[variable]?.trim();
  if (!program) return undefined;
  if (isUsable(program)) return program;
  console.error(
    `${variable} is ${JSON.stringify(program)}, which does not run as Redis 7 or later, or Valkey.`,
  );
  process.exit(1);
}

function unpacked(name) {
  const program = unpackDebianServer(name);
  return program && isUsable(program) ? program : undefined;
}

function isUsable(program) {
  const { stdout } = spawnSync(program, ['--version'], { encoding: 'utf8' });
  return Number(/ v=(\d+)\./.exec(stdout ?? '')?.[1]) >= 7;
}
