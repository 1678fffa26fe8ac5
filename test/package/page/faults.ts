import { freeze, instanceAt, redisOf } from '../../demo/npm-start';
import { until } from '../../support/wait';
import type { DemoPage } from './demo-page';

const RESTART = 'Stop the demo with Ctrl-C, run npm start, then try again.';

export function faults(tab: DemoPage) {
  beforeEach(() => tab.open());

  async function whileFrozen(pid: number, action: () => Promise<unknown>) {
    const thaw = freeze(pid);
    await action().finally(thaw);
  }

  const alerts = (panel: string) => tab.page.locator(panel).getByRole('alert').allTextContents();

  async function expectFailedRace(message: string) {
    expect(await tab.page.getByRole('alert').allTextContents()).toEqual([message]);
    expect(await tab.text('#race .notice')).toBe('These are earlier results');
    expect(await tab.isDimmed('#race')).toBe(true);
  }

  it("shows the server's reason as text, and clears it with the next race", async () => {
    const json = { message: '<b>No</b> Redis' };
    await tab.page.route('**/race?*', (route) => route.fulfill({ status: 503, json }));
    await tab.raceAgain();
    await expectFailedRace('<b>No</b> Redis. Check that Redis is running, then try again.');

    await tab.page.unrouteAll();
    await tab.raceAgain();
    expect(await tab.page.getByRole('alert').count()).toBe(0);
    expect(await tab.isDimmed('#race')).toBe(false);
  });

  it('gives the status of a failure that has no reason, as from a proxy', async () => {
    await tab.page.route('**/race?*', (route) => route.fulfill({ status: 502, body: '<h1>Bad</h1>' }));
    await tab.raceAgain();
    await expectFailedRace(`The demo answered with status 502. ${RESTART}`);
  });

  it('names Redis when Redis hangs', async () => {
    await whileFrozen(redisOf(tab.demo), () => tab.raceAgain());
    await expectFailedRace('Redis does not answer. Check that Redis is running, then try again.');
  });

  it('names the other instance when that hangs', async () => {
    await whileFrozen(await instanceAt(tab.urls[1]), () => tab.raceAgain());
    await expectFailedRace(`The other instance does not answer. ${RESTART}`);
  });

  it('names the other instance when it hangs in a race, and the buyers behind it give up first', async () => {
    const b = await instanceAt(tab.urls[1]);
    await tab.page.getByLabel('In stock').fill('10');
    await tab.button('Race again').click();
    // The lock's own field, its holder and the waiters: every second one of those is B's.
    await until(async () => {
      const sales = await tab.redis.keys('lock:sale:*');
      return Math.max(...(await Promise.all(sales.map((sale) => tab.redis.hlen(sale))))) > 6;
    }, 'buyers to queue');
    await whileFrozen(b, () => tab.ended('#race'));
    await expectFailedRace(`The other instance does not answer. ${RESTART}`);
  });

  it.each([
    ['Redis', () => redisOf(tab.demo), /\. Check that Redis is running, then try again\.$/],
    ['the other instance', () => instanceAt(tab.urls[1]), /^The other instance does not answer\./],
  ])('names %s when it hangs in a burst of calls', async (_, find, cause) => {
    const pid = await find();
    const accounts = async () => (await tab.redis.keys('demo:provider:*')).length;
    const before = await accounts();
    await tab.button('Send ten calls').click();
    await until(async () => (await accounts()) === before + 2, 'the first calls');
    await whileFrozen(pid, () => tab.ended('#burst'));
    expect(await alerts('#burst')).toEqual([expect.stringMatching(cause)]);
  });

  it('charges once with @Idempotent when Redis hangs during the payment', async () => {
    await tab.page.route('**/payments?*', (route) =>
      route.continue({ url: `${tab.urls[0]}/payments?hold=2000` }),
    );
    const sent = tab.page.waitForRequest('**/payments?*');
    await tab.button('Pay $20').click();
    const order = (await sent).headers()['idempotency-key'];
    await until(async () => (await tab.redis.keys(`lock:*${order}*`)).length > 0, 'the payment to begin');
    await whileFrozen(redisOf(tab.demo), () =>
      tab.page.locator('#idempotent').getByText('not confirmed').waitFor(),
    );
    expect(await alerts('#payment')).toEqual([expect.stringContaining('Check that Redis is running')]);

    await tab.button('Pay $20').click();
    await tab.paid();
    expect(await tab.text('#idempotent .score b')).toBe('charged once');
  });

  it("gives up after 12 seconds when the page's own instance hangs", async () => {
    await tab.page.clock.install();
    await whileFrozen(await instanceAt(tab.urls[0]), async () => {
      await tab.button('Race again').click();
      await tab.page.clock.fastForward(12_000);
      await tab.ended('#race');
    });
    await expectFailedRace(`The demo has not answered in 12 seconds. ${RESTART}`);
  });

  it('says in each panel how to start the demo when it has stopped', async () => {
    const message = 'The demo cannot be reached. Run npm start, then try again.';
    await tab.stop();
    await tab.raceAgain();
    await expectFailedRace(message);

    await tab.button('Send two requests').click();
    await tab.button('Pay $20').click();
    await tab.button('Send ten calls').click();
    for (const panel of ['#try-once', '#payment', '#burst']) {
      expect(await tab.page.locator(panel).getByRole('alert').textContent()).toBe(message);
    }
    await tab.page.locator('#idempotent').getByText('not confirmed').waitFor();
  });
}
