import type { DemoPage } from './demo-page';

export function layout(tab: DemoPage) {
  const resize = (width: number) => tab.page.setViewportSize({ width, height: 700 });

  // The second has as many labels as an axis can have, and the longest.
  it.each([1000, 11_500])('keeps the labels of a %i ms axis apart at every width', async (ended) => {
    const buyers = [{ instance: 'A', asked: 0, began: 0, ended, saw: 1, bought: true }];
    await tab.page.route('**/race?*', (route) => route.fulfill({ json: { stock: 1, sold: 1, buyers } }));
    await tab.open();

    const crowded = [];
    for (const width of [320, 400, 460, 480, 700, 960, 970, 1000, 1040, 1400]) {
      await resize(width);
      const labels = await tab.boxes('#locked .tick');
      expect(labels).toHaveLength(6);
      if (labels.some((label, i) => i > 0 && label.left < labels[i - 1].right + 4)) crowded.push(width);
    }
    expect(crowded).toEqual([]);
  });

  it('gives the timeline most of a 320 px screen, and fits every panel into it', async () => {
    await resize(320);
    await tab.open();
    await tab.button('Pay $20').dblclick();
    await tab.button('Send two requests').click();
    await tab.page.getByText('More to try with curl').click();
    await tab.ended('#try-once');

    const [track] = await tab.boxes('#locked .track');
    expect(track.width).toBeGreaterThan(240);
    expect(await tab.page.evaluate('document.documentElement.scrollWidth')).toBe(320);
  });

  it.each([320, 480, 1000, 1200])(
    'keeps Pay in its place when the first race ends, at %i px',
    async (width) => {
      await resize(width);
      const races = await tab.holdRaces();
      await tab.page.goto(tab.urls[0]);
      const before = await tab.button('Pay $20').boundingBox();
      races.finish();
      await tab.ended('#race');
      expect((await tab.button('Pay $20').boundingBox()).y).toBeCloseTo(before.y, 0);
    },
  );

  it('fits every panel and notice into 320 px when the text is twice its size', async () => {
    const browser = await tab.page.context().newCDPSession(tab.page);
    await browser.send('Page.setFontSizes', { fontSizes: { standard: 32, fixed: 26 } });
    await resize(320);
    await tab.open();
    await tab.page.getByLabel('In stock').fill('4');
    const [notice] = await tab.boxes('#race .notice');
    expect(notice.left).toBeGreaterThanOrEqual(0);
    expect(notice.right).toBeLessThanOrEqual(320);

    await tab.button('Pay $20').dblclick();
    await tab.button('Send two requests').click();
    await tab.page.getByText('More to try with curl').click();
    await Promise.all([tab.sendBurst(), tab.ended('#try-once'), tab.paid()]);
    expect(await tab.page.evaluate('getComputedStyle(document.body).fontSize')).toBe('30px');
    expect(await tab.page.evaluate('document.documentElement.scrollWidth')).toBe(320);
    const overflowing = await tab.page
      .locator('.card, button')
      .evaluateAll((nodes) => nodes.filter((n) => n.scrollWidth > n.clientWidth).map((n) => n.textContent));
    expect(overflowing).toEqual([]);
  });
}
