import fc from 'fast-check';
import { Alarm, now } from '../../libs/lock/src/core/timed';
import { range } from './helpers';
import { runs } from './model/runs';

const COUNT = 24;
const which = fc.nat(COUNT - 1);
const span = fc.oneof(
  { weight: 12, arbitrary: fc.integer({ min: 1, max: 60 }) },
  fc.constantFrom(2 ** 31 + 5, Infinity),
);
const change = fc.record({ which, how: fc.constantFrom('wakeAt', 'wakeAt', 'wakeBy', 'sleep'), span });
const step = fc.oneof(
  { weight: 6, arbitrary: change },
  fc.oneof({ weight: 9, arbitrary: fc.nat(20) }, fc.constant(2 ** 31)),
);

beforeAll(() => void jest.useFakeTimers());

it('alarms wake once, on time and in order, on one timer that goes with the last of them', () => {
  // An alarm that wakes makes one change of its own, as a lease does when it plans its next renewal.
  const reactions = fc.array(change, { maxLength: 20 });
  const property = fc.property(fc.array(step, { maxLength: 150, size: 'max' }), reactions, (steps, given) => {
    const left = [...given];
    const due: number[] = range(COUNT).map(() => Infinity);
    const alarms = range(COUNT).map(
      (index) =>
        new Alarm(() => {
          expect([due[index], Math.min(...due)]).toEqual([now(), now()]);
          due[index] = Infinity;
          if (left.length > 0) apply(left.pop());
        }),
    );
    function apply({ which, how, span }) {
      const at = how === 'sleep' ? Infinity : now() + span;
      due[which] = how === 'wakeBy' ? Math.min(due[which], at) : at;
      alarms[which][how](at);
    }
    try {
      for (const each of steps) {
        if (typeof each === 'number') jest.advanceTimersByTime(each);
        else apply(each);
        const next = Math.min(...due);
        if (next <= now()) throw new Error('An alarm did not wake');
        if (jest.getTimerCount() !== (next === Infinity ? 0 : 1)) throw new Error('Wrong number of timers');
      }
    } finally {
      for (const alarm of alarms) alarm.sleep();
    }
  });
  fc.assert(property, runs(200));
});

it('an alarm that throws does not stop the others', () => {
  const wake = jest.fn();
  new Alarm(() => {
    throw new Error('mine');
  }).in(1);
  new Alarm(wake).in(2);
  expect(() => jest.advanceTimersByTime(1)).toThrow('mine');
  jest.advanceTimersByTime(1);
  expect(wake).toHaveBeenCalledTimes(1);
});

it('a far alarm does not ask Node for a timer that would fire at once', () => {
  const set = jest.spyOn(globalThis, 'setTimeout');
  new Alarm(() => {}).in(2 ** 40).sleep();
  expect(set.mock.calls).toEqual([[expect.any(Function), 2 ** 31 - 1]]);
});
