const base = require('../../jest.config');

module.exports = {
  ...base,
  rootDir: '../..',
  roots: ['<rootDir>/test/providers', '<rootDir>/test/contract'],
  // The contract suite takes its stores from this.
  globals: { CONTRACT_ON_PROVIDERS: true },
  // Two of the files do little but wait for most of a minute.
  maxWorkers: Math.max(base.maxWorkers, 3),
};
