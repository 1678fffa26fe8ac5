// Lints the Lua scripts, each whole, as Redis gets it.
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { createRequire } from 'node:module';
import { buildLibrary, fail, installDependencies, root } from './setup.mjs';

const FOLDER = `${root}dist/cjs/stores/redis/scripts`;
const GIVEN_BY_REDIS = ['redis', 'KEYS', 'ARGV', 'cmsgpack', 'struct'];

await installDependencies();
buildLibrary();
const require = createRequire(import.meta.url);
const scripts = readdirSync(FOLDER)
  .filter((file) => file.endsWith('.js'))
  .flatMap((file) => Object.entries(require(`${FOLDER}/${file}`)))
  .filter(([, value]) => typeof value.text === 'string');
if (scripts.length === 0) fail(`There are no scripts in ${FOLDER}.`);

for (const [name, { text }] of scripts) {
  const flags = ['--std', 'lua51', '--max-line-length', '130', '--filename', name, '--read-globals'];
  const { status, error } = spawnSync('luacheck', ['-', ...flags, ...GIVEN_BY_REDIS], {
    input: text,
    stdio: ['pipe', 'inherit', 'inherit'],
  });
  if (error) fail('This needs luacheck. Install it with `sudo apt-get install lua-check`.');
  if (status !== 0) process.exitCode = 1;
}
