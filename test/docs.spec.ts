import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import ts from 'typescript';

const root = resolve(__dirname, '..');
const pages = [
  'README.md',
  'CHANGELOG.md',
  'CONTRIBUTING.md',
  ...readdirSync(join(root, 'docs')).map((name) => `docs/${name}`),
]
  .filter((name) => name.endsWith('.md'))
  .map((name) => ({ name, text: readFileSync(join(root, name), 'utf8') }));

// What the examples take from the reader's own application.
const SURROUNDINGS = `
declare const locks: import('nestjs-locked').LockService;
declare const db: { query(sql: string, values?: unknown[]): Promise<{ rowCount: number }> };
declare class AppModule {}
`;

it('compiles every example', () => {
  const files = new Map([[join(root, 'surroundings.d.ts'), SURROUNDINGS]]);
  for (const { name, text } of pages) {
    for (const [index, [, code]] of [...text.matchAll(/^```ts\n(.*?)^```/gms)].entries()) {
      files.set(join(root, `${name}.${index + 1}.ts`), `${code}\nexport {};`);
    }
  }
  const { config } = ts.readConfigFile(join(root, 'tsconfig.json'), ts.sys.readFile);
  const options = {
    ...ts.parseJsonConfigFileContent(config, ts.sys, root).options,
    module: ts.ModuleKind.ES2022,
    types: ['node', 'jest'],
  };
  const host = ts.createCompilerHost(options);
  host.readFile = (file) => files.get(file) ?? ts.sys.readFile(file);
  const program = ts.createProgram([...files.keys()], options, host);
  const faults = [...files.keys()].flatMap((file) =>
    ts.getPreEmitDiagnostics(program, program.getSourceFile(file)),
  );

  expect(files.size).toBeGreaterThan(20);
  expect(ts.formatDiagnostics(faults, host)).toBe('');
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
