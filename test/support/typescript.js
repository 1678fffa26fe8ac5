// Lets a process of its own load the tests' TypeScript files, for applications that need decorator syntax.
const { readFileSync } = require('node:fs');
const ts = require('typescript');

const compilerOptions = {
  module: ts.ModuleKind.CommonJS,
  target: ts.ScriptTarget.ES2022,
  esModuleInterop: true,
  experimentalDecorators: true,
  emitDecoratorMetadata: true,
  useDefineForClassFields: false,
};

require.extensions['.ts'] = (module, file) =>
  module._compile(ts.transpile(readFileSync(file, 'utf8'), compilerOptions, file), file);
