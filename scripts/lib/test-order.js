// In a fresh clone jest has no timings, and starts the largest spec files first. These are small and take long, so
// they would run last, with every other worker idle.
const Sequencer = require('@jest/test-sequencer').default;

const LONG = /\b(contract|busy-process)\.spec\.ts$/;

module.exports = class extends Sequencer {
  sort(tests) {
    return super.sort(tests).sort((a, b) => LONG.test(b.path) - LONG.test(a.path));
  }
};
