// Users' projects, in a folder outside the checkout, where nothing can resolve to our own node_modules.
const { execFile, fork } = require('node:child_process');
const fs = require('node:fs');
const { tmpdir } = require('node:os');
const { join } = require('node:path');
const { pathToFileURL } = require('node:url');
const { promisify } = require('node:util');
const { supervise } = require('../support/orphans');
const { devDependencies } = require('../../package.json');

const root = join(__dirname, '../..');
const tool = (name) => join(root, 'node_modules/.bin', name);
const scratchFolder = () => fs.mkdtempSync(join(tmpdir(), 'nestjs-locked-'));

/** Gives the standard output. A failure carries it too, since compilers report there. */
async function run(cwd, program, ...args) {
  const { stdout } = await promisify(execFile)(program, args, { cwd }).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

async function pack(folder) {
  const [{ filename, files }] = JSON.parse(
    await run(root, 'npm', 'pack', '--json', '--silent', '--pack-destination', folder),
  );
  return { tarball: join(folder, filename), files: files.map(({ path }) => path) };
}

/** Commits the working tree to a new repository, so that uncommitted changes are tested too. */
async function gitUrl(folder) {
  const repository = join(folder, 'repository');
  await run(folder, 'git', 'init', repository);
  const git = (...args) =>
    run(root, 'git', '--git-dir', join(repository, '.git'), '--work-tree', root, ...args);
  await git('add', '--all');
  const identity = [
    '-c',
    'user.name=test',
    '-c',
    'user.email=test@example.com',
    '-c',
    'commit.gpgsign=false',
  ];
  await git(...identity, 'commit', '--no-verify', '--message', 'Snapshot');
  return `git+${pathToFileURL(repository)}`;
}

const installers = {
  npm: ['npm', 'install', '--no-audit', '--no-fund', '--prefer-offline'],
  // Without hoisting, a package can load only what it declares.
  pnpm: ['npx', '--yes', 'pnpm@10', 'install', '--config.hoist=false', '--store-dir=../pnpm-store'],
};

/**
 * Installs `library` beside the given major versions, and compiles the application with type checks.
 * `files` names what it takes from the folder `app`, and `generate(dir)` may add to that.
 */
async function createProject(folder, project) {
  const { library, nest, ioredis, node, type, extra, files = ['main.ts'], installer = 'npm' } = project;
  const dir = fs.mkdtempSync(join(folder, 'app-'));
  const write = (name, json) => fs.writeFileSync(join(dir, name), JSON.stringify(json));
  write('package.json', {
    private: true,
    type,
    dependencies: {
      '@nestjs/common': `${nest}`,
      '@nestjs/core': `${nest}`,
      '@nestjs/platform-express': `${nest}`,
      '@types/node': devDependencies['@types/node'],
      ioredis: `${ioredis}`,
      'nestjs-locked': library,
      ...(node && { node: `${node}` }),
      ...extra,
    },
    allowScripts: { node: true, prisma: false, '@prisma/engines': false, '@apollo/protobufjs': false },
  });
  // The first is what `nest new` wrote up to Nest 10.
  const modules = nest === 10 && type === 'commonjs' ? { module: 'commonjs' } : { module: 'nodenext' };
  const decorators = { experimentalDecorators: true, emitDecoratorMetadata: true };
  write('tsconfig.json', {
    compilerOptions: { target: 'ES2021', strict: true, skipLibCheck: true, ...modules, ...decorators },
  });
  for (const file of files) fs.copyFileSync(join(__dirname, 'app', file), join(dir, file));
  await run(dir, ...installers[installer]);
  await project.generate?.(dir);
  await run(dir, tool('tsc'));
  return {
    dir,
    main: join(dir, 'main.js'),
    node: node ? join(dir, 'node_modules/node/bin/node') : process.execPath,
  };
}

/** `close()` closes the application and gives its exit code, so it hangs if anything keeps Node alive. */
async function startApp({ main, node }, env) {
  const child = fork(main, { execPath: node, execArgv: [], env: { ...process.env, ...env }, silent: true });
  const { exited, kill } = supervise(child);
  let output = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
  const url = await new Promise((resolve, reject) => {
    child.once('message', resolve);
    child.once('close', (code) => reject(new Error(`The application ended with ${code}:\n${output}`)));
  });
  return { url, kill, close: () => (child.disconnect(), exited) };
}

module.exports = { createProject, gitUrl, pack, root, run, scratchFolder, startApp, tool };
