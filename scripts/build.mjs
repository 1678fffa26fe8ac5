// Builds the library twice: Nest 10 and 11 applications are mostly CommonJS, and Nest 12 is ESM only.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));
const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');

async function compile(outDir, ...flags) {
  rmSync(outDir, { recursive: true, force: true });
  const args = [tsc, '-p', 'libs/lock/tsconfig.lib.json', '--outDir', outDir, ...flags];
  const [code] = await once(spawn(process.execPath, args, { stdio: 'inherit' }), 'exit');
  return code === 0;
}

const built = await Promise.all([
  compile('dist/cjs'),
  compile('dist/esm', '--module', 'es2022', '--noCheck'),
]);
if (built.includes(false)) process.exit(1);
writeFileSync('dist/esm/package.json', '{ "type": "module" }\n');
