// Unpacks a server from the system's apt sources into .cache. It needs no root and changes nothing outside that folder.
import { execFileSync, spawnSync } from 'node:child_process';
import fs from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const cache = fileURLToPath(new URL('../../.cache', import.meta.url));

/** Gives the path of a program that runs `<name>-server`, or undefined where apt cannot supply one. */
export function unpackDebianServer(name) {
  const home = join(cache, name);
  const program = join(home, `${name}-server`);
  if (fs.existsSync(program)) return program;
  if (spawnSync('apt-get', ['--version']).status !== 0) return undefined;

  console.log(`Unpacking the ${name}-server package into .cache/${name}...`);
  fs.mkdirSync(cache, { recursive: true });
  const scratch = fs.mkdtempSync(join(cache, 'apt-'));
  try {
    const files = join(scratch, 'files');
    for (const archive of download(name, scratch)) run('dpkg-deb', '--extract', archive, files);
    fs.writeFileSync(join(files, `${name}-server`), launcher(name), { mode: 0o755 });
    // Moved into place last, so that an interrupted run leaves nothing that looks complete.
    fs.rmSync(home, { recursive: true, force: true });
    fs.renameSync(files, home);
    return program;
  } catch (error) {
    console.error(`Could not unpack ${name}-server: ${(error.stderr || error.message).trim()}`);
    return undefined;
  } finally {
    fs.rmSync(scratch, { recursive: true, force: true });
  }
}

/** Downloads the server and whichever of its libraries this machine lacks. */
function download(name, scratch) {
  const [lists, archives, sources, config] = ['lists', 'archives', 'sources.list', 'apt.conf'].map((entry) =>
    join(scratch, entry),
  );
  for (const folder of [lists, archives]) fs.mkdirSync(join(folder, 'partial'), { recursive: true });
  // The system's hooks write to folders that belong to root.
  const hooks = ['Pre-Invoke', 'Post-Invoke', 'Post-Invoke-Success'];
  fs.writeFileSync(config, hooks.map((hook) => `#clear APT::Update::${hook};\n`).join(''));
  const options = [`Dir::State::Lists=${lists}`, `Dir::Cache=${scratch}`, 'Debug::NoLocking=true'];

  const backports = name === 'valkey' && bookwormBackports();
  if (backports) {
    const own = '/etc/apt/sources.list';
    fs.writeFileSync(sources, `${fs.existsSync(own) ? fs.readFileSync(own, 'utf8') : ''}\n${backports}\n`);
    options.push(`Dir::Etc::SourceList=${sources}`);
  }

  const apt = (...args) => run('apt-get', '-qq', '-c', config, ...options.flatMap((o) => ['-o', o]), ...args);
  apt('update');
  apt(
    'install',
    '--download-only',
    '--reinstall',
    '--no-install-recommends',
    `${name}-server`,
    `${name}-tools`,
  );
  return fs
    .readdirSync(archives)
    .filter((file) => file.endsWith('.deb'))
    .map((file) => join(archives, file));
}

/** Debian 12 has Valkey only in backports. Gives that source, on the mirror in use, unless apt already has it. */
function bookwormBackports() {
  const sources = run(
    'apt-get',
    'indextargets',
    '--no-release-info',
    '--format',
    '$(RELEASE) $(COMPONENT) $(REPO_URI)',
  )
    .split('\n')
    .map((line) => line.split(' '));
  const mirrorOf = (suite) => sources.find(([release, part]) => release === suite && part === 'main')?.[2];
  // Vendors' repositories are called bookworm too, but have no -updates suite.
  const mirror = mirrorOf('bookworm-updates') ?? mirrorOf('bookworm');
  return mirror && !mirrorOf('bookworm-backports') && `deb ${mirror} bookworm-backports main`;
}

/** `exec` keeps the process id, so that signals from a test reach the server itself. */
function launcher(name) {
  return `#!/bin/sh
here=\${0%/*}
for libraries in "$here"/usr/lib/*-linux-*; do
  export LD_LIBRARY_PATH="$libraries\${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
done
exec "$here/usr/bin/${name}-server" "$@"
`;
}

function run(program, ...args) {
  return execFileSync(program, args, { encoding: 'utf8', stdio: ['ignore', 'pipe', 'pipe'] });
}
