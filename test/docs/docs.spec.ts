import { existsSync, readFileSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { compileExamples, pagesIn, root } from './examples';

const pages = pagesIn(root);

it('compiles every example', () => {
  const { count, errors } = compileExamples(pages);
  expect(count).toBeGreaterThanOrEqual(20);
  expect(errors).toBe('');
}, 120_000);

it('links only to files and headings that exist', () => {
  const anchors = (file) =>
    [...readFileSync(file, 'utf8').matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const broken = pages.flatMap(({ name, text }) =>
    [...text.matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)]
      .filter(([, path, anchor]) => {
        const file = path ? resolve(root, dirname(name), path) : join(root, name);
        return !existsSync(file) || (anchor && !anchors(file).includes(anchor));
      })
      .map(([link]) => `${name}: ${link}`),
  );
  expect(broken).toEqual([]);
});
