// An earlier revision of this library, as one more contender.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, renameSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { fail, root } from '../scripts/setup.mjs';

const run = (cwd, program, ...args) => execFileSync(program, args, { cwd, encoding: 'utf8', stdio: 'pipe' });

function commitOf(revision) {
  try {
    return run(root, 'git', 'rev-parse', '--verify', '--end-of-options', `${revision}^{commit}`).trim();
  } catch {
    return fail(`--against takes a git revision, and ${JSON.stringify(revision)} is none in this clone.`);
  }
}

/** Gives the folder of its CommonJS build, which uses the dependencies that are installed now. */
export function buildRevision(revision) {
  const commit = commitOf(revision);
  const source = join(root, '.cache', 'bench', commit);
  const build = join(source, 'build');
  if (existsSync(build)) return build;
  console.error(`Building ${revision}...`);
  mkdirSync(source, { recursive: true });
  run(root, 'git', 'archive', '--output', join(source, 'source.tar'), commit);
  run(source, 'tar', '-xf', 'source.tar');
  const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
  run(source, process.execPath, tsc, '-p', 'libs/lock/tsconfig.lib.json', '--outDir', 'draft', '--noCheck');
  renameSync(join(source, 'draft'), build);
  return build;
}
