import { join } from 'node:path';
import ts from 'typescript';

// Jest only strips types, so the fixture's @ts-expect-error lines need a real compile.
it('compiles the right uses of the decorators and refuses the wrong ones', () => {
  const root = join(__dirname, '../../..');
  const { config } = ts.readConfigFile(join(root, 'tsconfig.json'), ts.sys.readFile);
  const { options } = ts.parseJsonConfigFileContent(config, ts.sys, root);
  const fixture = join(__dirname, 'fixtures/decorator-types.ts');
  const program = ts.createProgram([fixture], { ...options, noEmit: true });
  const source = program.getSourceFile(fixture);
  const problems = [
    ...program.getSyntacticDiagnostics(source),
    ...program.getSemanticDiagnostics(source),
  ].map(
    ({ start, messageText }) =>
      `line ${source.getLineAndCharacterOfPosition(start).line + 1}: ${ts.flattenDiagnosticMessageText(messageText, '\n')}`,
  );
  expect(problems).toEqual([]);
});
