import js from '@eslint/js';
import tseslint from 'typescript-eslint';

/** Imports run one way, towards core. */
const layer = (folder, forbidden) => ({
  files: [`libs/lock/src/${folder}/**`],
  rules: {
    'no-restricted-imports': [
      'error',
      { patterns: [{ group: forbidden, message: `${folder} may not depend on this.` }] },
    ],
  },
});
const outer = ['**/nest/**', '**/cli/*', '**/index.js', '@nestjs/core'];

export default tseslint.config(
  { ignores: ['**/dist', '.cache', 'coverage'] },
  js.configs.recommended,
  tseslint.configs.recommended,
  {
    rules: {
      'no-undef': 'off',
      '@typescript-eslint/no-unused-vars': ['error', { ignoreUsingDeclarations: true }],
    },
  },
  {
    files: ['libs/**/*.{ts,cts}', 'apps/**/*.ts'],
    languageOptions: { parserOptions: { project: './tsconfig.json', tsconfigRootDir: import.meta.dirname } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      'no-nested-ternary': 'error',
      'no-sequences': ['error', { allowInParentheses: false }],
      '@typescript-eslint/no-floating-promises': 'error',
      '@typescript-eslint/no-misused-promises': 'error',
    },
  },
  layer('core', [...outer, '**/stores/**', '**/recipes/**', 'ioredis']),
  layer('stores', [...outer, '**/recipes/**', '@nestjs/*']),
  layer('recipes', [...outer, '**/stores/**', 'ioredis']),
  {
    files: ['libs/lock/src/{core,recipes}/**', 'libs/lock/src/nest/{decorators,limits,replay,request}/**'],
    rules: {
      'no-restricted-syntax': [
        'error',
        {
          selector: `:matches(PropertyDefinition, AssignmentExpression[left.type='MemberExpression']) > :function`,
          message:
            'V8 puts a function that is assigned to a property in its old generation, where it keeps the whole call ' +
            'in memory until a full garbage collection. Use a method, or a constant.',
        },
      ],
    },
  },
  { files: ['test/**'], rules: { '@typescript-eslint/no-explicit-any': 'off' } },
  { files: ['**/*.{js,cjs,cts}'], rules: { '@typescript-eslint/no-require-imports': 'off' } },
);
