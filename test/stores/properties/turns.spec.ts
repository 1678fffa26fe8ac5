// Calls with a `per` that are held up between coming and taking their turn, on a clock that the test sets.
import { ask, Host, memoryStoreOn, type Rig, START, startRig } from './rig';

let rig: Rig;
let time = START;
const MemoryStore = memoryStoreOn(() => time);

beforeAll(async () => (rig = await startRig(['ann'])));
afterAll(() => rig.stop());

describe.each([
  ['memory', () => new MemoryStore().connect(new Host('ann'))],
  ['Redis', () => rig.sessions[0]],
])('a job that runs every 100 ms, up to 10 ms early, in %s', (_, connect) => {
  /** Each call is when it came, and when it reaches the store if that is later. Gives whether each ran. */
  async function runs(...calls: [came: number, arrives?: number][]) {
    await rig.reset();
    const [store, ran] = [connect(), []];
    for (const [came, arrives = came] of calls) {
      await rig.setClock((time = START + arrives));
      await rig.sweep();
      const id = `ann.${ran.length}`;
      const turn = { key: 'job', id, per: 100, slack: 10, tick: 0, age: arrives - came };
      ran.push((await ask(store, 'turn', turn)).value === 'due');
      await ask(store, 'confirm', 'job', id);
    }
    return ran;
  }

  it.each([99, 100, 150])('is not brought forward by an early call that is held up until %d', async (end) => {
    expect(await runs([0], [90, end], [189], [190])).toEqual([true, true, false, true]);
  });

  it.each([100, 199])('is not run by a call that came too soon and is held up until %d', async (end) => {
    expect(await runs([0], [50, end], [end])).toEqual([true, false, true]);
  });

  it('runs no more often for calls that are held up until the last turn is forgotten', async () => {
    const ran = await runs([0], [100], [200], [10, 400], [110, 400], [210, 400]);
    expect(ran).toEqual([true, true, true, true, false, false]);
  });

  it('is not put off by a call that came on time and is held up', async () => {
    expect(await runs([0], [100, 180], [200], [1000, 1080], [1100])).toEqual(Array(5).fill(true));
  });
});
