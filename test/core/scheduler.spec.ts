import fc from 'fast-check';
import { now } from '../../libs/lock/src/core/time/clock';
import { Scheduler } from '../../libs/lock/src/core/time/scheduler';
import { range } from '../contract/helpers';
import { runs } from '../stores/properties/runs';

const COUNT = 24;
const span = fc.oneof({ weight: 6, arbitrary: fc.integer({ min: 1, max: 60 }) }, fc.constant(Infinity));
const change = fc.record({ which: fc.nat(COUNT - 1), span });
const step = fc.oneof({ weight: 6, arbitrary: change }, fc.nat(20));

beforeAll(() => void jest.useFakeTimers());

it('tasks ring once, on time and in order, on one timer that goes with the last of them', () => {
  // A task that rings makes one change of its own, as a lease does when it plans its next renewal.
  const reactions = fc.array(change, { maxLength: 20 });
  const property = fc.property(fc.array(step, { maxLength: 150, size: 'max' }), reactions, (steps, given) => {
    const scheduler = new Scheduler();
    const left = [...given];
    const due: number[] = range(COUNT).map(() => Infinity);
    const tasks = range(COUNT).map((index) => ({
      due: Infinity,
      slot: -1,
      ring() {
        expect([due[index], Math.min(...due)]).toEqual([now(), now()]);
        due[index] = Infinity;
        if (left.length > 0) apply(left.pop());
      },
    }));
    const apply = ({ which, span }) => {
      due[which] = now() + span;
      if (span === Infinity) scheduler.cancel(tasks[which]);
      else scheduler.schedule(tasks[which], due[which]);
    };
    try {
      for (const each of steps) {
        if (typeof each === 'number') jest.advanceTimersByTime(each);
        else apply(each);
        const next = Math.min(...due);
        if (next <= now()) throw new Error('A task did not ring');
        if (jest.getTimerCount() !== (next === Infinity ? 0 : 1)) throw new Error('Wrong number of timers');
      }
    } finally {
      for (const task of tasks) scheduler.cancel(task);
    }
  });
  fc.assert(property, runs(200));
});
