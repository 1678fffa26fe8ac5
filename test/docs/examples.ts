import { readdirSync, readFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import ts from 'typescript';

export const root = resolve(__dirname, '../..');

export interface Page {
  name: string;
  text: string;
}

/** The manual of the checkout in `folder`. */
export function pagesIn(folder: string): Page[] {
  const docs = readdirSync(join(folder, 'docs'), { recursive: true }).map((name) => `docs/${name}`);
  return ['README.md', 'CHANGELOG.md', 'CONTRIBUTING.md', ...docs]
    .filter((name) => name.endsWith('.md'))
    .map((name) => ({ name, text: readFileSync(join(folder, name), 'utf8') }));
}

export const blocksOf = (text: string, language: string) =>
  [...text.matchAll(new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, 'gms'))].map(([, code]) => code);

/** A block that begins with a file's name can be imported by others. */
export const fileNameOf = (code: string) => /^\/\/ ([\w.-]+\.ts)\n/.exec(code)?.[1];

// What the examples take from the reader's own application.
const SURROUNDINGS = `
declare const locks: import('nestjs-locked').LockService;
declare const db: { query(sql: string, values?: unknown[]): Promise<{ rowCount: number }> };
declare class AppModule {}
`;

/** Compiles the pages' TypeScript blocks against the present source, and gives their number and the errors. */
export function compileExamples(pages: Page[]) {
  const files = new Map([[join(root, 'surroundings.d.ts'), SURROUNDINGS]]);
  for (const { name, text } of pages) {
    for (const [index, code] of blocksOf(text, 'ts').entries()) {
      const file = fileNameOf(code) ?? `${name}.${index + 1}.ts`;
      files.set(join(root, file), `${code}\nexport {};`);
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
  host.fileExists = (file) => files.has(file) || ts.sys.fileExists(file);
  const program = ts.createProgram([...files.keys()], options, host);
  const faults = [...files.keys()].flatMap((file) =>
    ts.getPreEmitDiagnostics(program, program.getSourceFile(file)),
  );
  return { count: files.size - 1, errors: ts.formatDiagnostics(faults, host) };
}
