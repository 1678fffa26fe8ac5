import type { DemoPage } from './demo-page';

export function burst(tab: DemoPage) {
  beforeEach(() => tab.open());

  it("shows the provider's 429s without pacing, and none with it, from both instances", async () => {
    await tab.sendBurst();
    const refused = (await tab.boxes('#unpaced .track .bad')).length;
    expect(refused).toBeGreaterThan(0);
    expect(await tab.text('#unpaced .score')).toBe(`${10 - refused} served of 10 calls ${refused} got 429`);
    expect(await tab.text('#paced .score')).toBe('10 served of 10 calls none got 429');
    expect(await tab.texts('#paced .result')).toEqual(Array(10).fill('got 200'));
    expect(new Set(await tab.texts('#paced .caller em'))).toEqual(new Set(['A', 'B']));
    expect(tab.consoleErrors).toEqual([]);
  });

  it('runs from the keyboard, and keeps the focus', async () => {
    await tab.button('New order').focus();
    for (const key of ['Tab', 'Enter']) await tab.page.keyboard.press(key);
    await tab.ended('#burst');
    expect(await tab.texts('#paced .result b')).toHaveLength(10);
    expect(await tab.texts(':focus')).toEqual(['Send ten calls']);
  });
}
