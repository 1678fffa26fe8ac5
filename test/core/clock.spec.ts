import { Alarm } from '../../libs/lock/src/core/time/clock';

beforeAll(() => void jest.useFakeTimers());

it('an alarm rings once, at the time that it was last given', () => {
  const ring = jest.fn();
  const alarm = new Alarm(ring).in(10).in(30);
  alarm.by(alarm.due + 5);
  alarm.by(alarm.due - 10);
  jest.advanceTimersByTime(19);
  expect(ring).not.toHaveBeenCalled();
  jest.advanceTimersByTime(1);
  expect([ring.mock.calls.length, jest.getTimerCount()]).toEqual([1, 0]);
});

it('an alarm that is further off than a Node timer can hold does not ring early', () => {
  const ring = jest.fn();
  new Alarm(ring).in(2 ** 32);
  jest.advanceTimersByTime(2 ** 32 - 1);
  expect(ring).not.toHaveBeenCalled();
  jest.advanceTimersByTime(1);
  expect(ring).toHaveBeenCalledTimes(1);
});
