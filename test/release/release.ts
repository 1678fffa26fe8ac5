import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { root } from '../docs/examples';

const COMMITS = {
  '0.1.0': '69c4eb355a394b944f5b7580c8041b228d8c435a',
  '0.2.0': '1caeecead752087a4ed65f293b0f6fd332b2548d',
};
type Release = keyof typeof COMMITS;

/** The one release that must run beside the present build. */
const LATEST: Release = '0.2.0';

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
export const releasedSource = (release: Release = LATEST) =>
  cached(`source-${COMMITS[release]}`, (folder) => {
    try {
      run(root, 'git', 'archive', '--output', join(folder, 'source.tar'), COMMITS[release]);
    } catch (cause) {
      const advice = 'In a shallow clone, run `git fetch --unshallow`';
      throw new Error(
        `This test needs the release's commit ${COMMITS[release]} from git history. ${advice}`,
        {
          cause,
        },
      );
    }
    run(folder, 'tar', '-xf', 'source.tar');
    rmSync(join(folder, 'source.tar'));
  });

/** The release's CommonJS build, as a path to require. It uses the dependencies that are installed now. */
export const releasedBuild = (release: Release = LATEST) =>
  cached(`build-${COMMITS[release]}`, (folder) => {
    const flags = ['-p', 'libs/lock/tsconfig.lib.json', '--outDir', folder, '--noCheck'];
    run(releasedSource(release), process.execPath, require.resolve('typescript/bin/tsc'), ...flags);
  });
