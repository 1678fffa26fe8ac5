const base = require('../../jest.config');

module.exports = {
  ...base,
  rootDir: '../..',
  roots: ['<rootDir>/test/package'],
  // These tests install and compile, so they need cores and time.
  maxWorkers: 1,
  maxConcurrency: 2,
  testTimeout: 600_000,
};
