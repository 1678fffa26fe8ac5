import { answer, failure } from '../../libs/lock/src/core/contract/store';
import { Change } from '../../libs/lock/src/recipes/take-back';

const lost = (sent: boolean) => Promise.resolve(failure(new Error('away'), sent));

function changeWith(undo: jest.Mock) {
  return new Change({ closed: false } as any, undo, 3_600_000);
}

beforeEach(() => void jest.useFakeTimers());
afterEach(() => void jest.useRealTimers());

it('a change that is held up on its way is undone again once it can no longer arrive', async () => {
  const applied = new Set<string>();
  const change = changeWith(jest.fn(async () => (applied.clear(), answer(undefined))));
  await change.attempt(lost(true));
  const done = change.takeBack();
  await jest.advanceTimersByTimeAsync(4999);
  applied.add('late');
  await jest.runAllTimersAsync();
  await done;
  expect(applied.size).toBe(0);
});

it('a change that was never sent is not undone, so an outage leaves no work behind', async () => {
  const undo = jest.fn(async () => answer(undefined));
  const change = changeWith(undo);
  await change.attempt(lost(false));
  void change.takeBack();
  await jest.runAllTimersAsync();
  expect(undo).not.toHaveBeenCalled();
});
