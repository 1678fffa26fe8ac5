// Builds the library twice: Nest 10 and 11 applications are mostly CommonJS, and Nest 12 is ESM only.
import { execFileSync } from 'node:child_process';
import { rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));
const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');

function compile(outDir, ...flags) {
  rmSync(outDir, { recursive: true, force: true });
  const args = [tsc, '-p', 'libs/lock/tsconfig.lib.json', '--outDir', outDir, ...flags];
  execFileSync(process.execPath, args, { stdio: 'inherit' });
}

compile('dist/cjs');
compile('dist/esm', '--module', 'es2022', '--noCheck');
writeFileSync('dist/esm/package.json', '{ "type": "module" }\n');
