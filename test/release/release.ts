import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { root } from '../docs/examples';

/** Release 0.1.0. */
const COMMIT = '69c4eb355a394b944f5b7580c8041b228d8c435a';

const run = (cwd: string, program: string, ...args: string[]) =>
  execFileSync(program, args, { cwd, stdio: 'pipe' });

/** Gives the folder `.cache/<name>`, which `fill` makes once. Test workers never see it half made. */
function cached(name: string, fill: (folder: string) => void): string {
  const folder = join(root, '.cache', name);
  if (existsSync(folder)) return folder;
  mkdirSync(join(root, '.cache'), { recursive: true });
  const draft = mkdtempSync(`${folder}-`);
  try {
    fill(draft);
    renameSync(draft, folder);
  } catch (error) {
    // Another worker may have finished first.
    if (!existsSync(folder)) throw error;
  } finally {
    rmSync(draft, { recursive: true, force: true });
  }
  return folder;
}

/** The folder with the release's files. */
export const releasedSource = () =>
  cached(`source-${COMMIT}`, (folder) => {
    try {
      run(root, 'git', 'archive', '--output', join(folder, 'source.tar'), COMMIT);
    } catch (cause) {
      const advice = 'In a shallow clone, run `git fetch --unshallow`';
      throw new Error(`This test needs the release's commit ${COMMIT} from git history. ${advice}`, {
        cause,
      });
    }
    run(folder, 'tar', '-xf', 'source.tar');
    rmSync(join(folder, 'source.tar'));
  });

/** The release's CommonJS build, as a path to require. It uses the dependencies that are installed now. */
export const releasedBuild = () =>
  cached(`build-${COMMIT}`, (folder) => {
    const flags = ['-p', 'libs/lock/tsconfig.lib.json', '--outDir', folder, '--noCheck'];
    run(releasedSource(), process.execPath, require.resolve('typescript/bin/tsc'), ...flags);
  });
