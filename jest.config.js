const { readdirSync } = require('node:fs');
const { availableParallelism } = require('node:os');
const { scripts } = require('./package.json');

// scripts/test.mjs sets this for `npm run test:NAME`.
const suite = process.env.TEST_SUITE;

// `npm test` runs every folder that has no command of its own.
const folders = readdirSync(`${__dirname}/test`, { withFileTypes: true })
  .filter((entry) => entry.isDirectory() && !scripts[`test:${entry.name}`])
  .map(({ name }) => name);

module.exports = {
  testEnvironment: 'node',
  roots: (suite ? [suite] : folders).map((name) => `<rootDir>/test/${name}`),
  testRegex: '\\.spec\\.ts$',
  // Tests mostly wait, so `npm test` has a worker more than there are cores. The other suites do not, since a stall
  // would cost them their 2 s leases.
  maxWorkers: Math.min(availableParallelism() + (suite ? 0 : 1), 8),
  // Each spec file leaves its AsyncLocalStorages on, and they slow every later promise until the worker is replaced.
  workerIdleMemoryLimit: suite ? undefined : '300MB',
  testSequencer: '<rootDir>/scripts/lib/test-order.js',
  maxConcurrency: 10,
  testTimeout: 60_000,
  moduleFileExtensions: ['ts', 'cts', 'js', 'cjs', 'json'],
  transform: { '\\.c?ts$': ['ts-jest', { tsconfig: '<rootDir>/test/tsconfig.json' }] },
  moduleNameMapper: {
    '^nestjs-locked$': '<rootDir>/libs/lock/src',
    '^nestjs-locked/(.*)$': '<rootDir>/libs/lock/src/$1',
    '^(\\.{1,2}/.*)\\.js$': ['$1.js', '$1'],
    '^(\\.{1,2}/.*)\\.cjs$': ['$1.cjs', '$1.cts'],
  },
};
