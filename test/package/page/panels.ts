import { exec } from 'node:child_process';
import { promisify } from 'node:util';
import { until } from '../../support/wait';
import type { DemoPage } from './demo-page';

export function panels(tab: DemoPage) {
  beforeEach(() => tab.open());

  it('shows both answers of /testLock', async () => {
    await tab.button('Send two requests').click();
    await tab.ended('#try-once');
    expect(await tab.texts('#try-once .score strong')).toEqual(['200', '409']);
    expect(await tab.texts('#try-once samp')).toEqual([
      'Lock acquired and business logic executed',
      'Failed to acquire lock',
    ]);
  });

  it('says that something else holds the lock when both requests to /testLock are turned away', async () => {
    const otherTab = fetch(`${tab.urls[1]}/testLock?hold=4000`);
    await until(() => tab.redis.exists('lock:lockKey'), 'the lock to be held');
    await tab.button('Send two requests').click();
    await tab.ended('#try-once');
    await otherTab;
    expect(await tab.page.getByRole('alert').allTextContents()).toEqual([
      'Both requests got 409, because something else holds the lock, such as another tab. Try again in a moment.',
    ]);
  });

  it('lists curl commands that run as they are copied', async () => {
    await tab.page.getByText('More to try with curl').click();
    const commands = await tab.page.locator('dt').allInnerTexts();
    expect(commands.length).toBeGreaterThan(8);
    for (const command of commands) {
      expect(command).toMatch(/^curl /);
      expect(command).toContain(`${tab.urls[0]}/`);
      await promisify(exec)(`${command} --fail --noproxy '*'`);
    }
  });

  it("shows the server's answers as text", async () => {
    await tab.page.route('**/testLock?*', (route) => route.fulfill({ body: '<b>In</b>' }));
    await tab.page.route('**/payments*', (route) => route.fulfill({ json: { charge: '<b>1</b>' } }));
    await tab.button('Send two requests').click();
    await tab.button('Pay $20').click();
    await Promise.all([tab.ended('#try-once'), tab.paid()]);
    expect(await tab.texts('#try-once samp')).toEqual(['<b>In</b>', '<b>In</b>']);
    expect(await tab.texts('.clicks code')).toEqual(['<b>1</b>', '<b>1</b>']);
  });
}
