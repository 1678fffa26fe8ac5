import type { DemoPage } from './demo-page';

export function race(tab: DemoPage) {
  beforeEach(() => tab.open());

  async function checkoutsOverlap(card: string) {
    const bars = await tab.boxes(`${card} .track i:not(.waiting)`);
    expect(bars).toHaveLength(10);
    return bars.some((bar, i) => i > 0 && bar.left + 1 < bars[i - 1].right);
  }

  async function enter(buyers: number, stock: number) {
    await tab.page.getByLabel('Buyers').fill(`${buyers}`);
    await tab.page.getByLabel('In stock').fill(`${stock}`);
  }

  it('shows on opening that buyers oversell without the lock and take turns with it', async () => {
    expect(await tab.text('#unlocked .score')).toMatch(/^\d+ sold of 3 in stock \d oversold$/);
    expect(await tab.text('#locked .score')).toBe('3 sold of 3 in stock none oversold');
    expect(await checkoutsOverlap('#unlocked')).toBe(true);
    expect(await checkoutsOverlap('#locked')).toBe(false);
    expect(new Set(await tab.texts('#locked .caller em'))).toEqual(new Set(['A', 'B']));
    expect(tab.consoleErrors).toEqual([]);
  });

  it('races again with other numbers', async () => {
    await enter(6, 2);
    await tab.raceAgain();
    expect(await tab.text('#locked .score')).toBe('2 sold of 2 in stock none oversold');
    const outcomes = await tab.texts('#locked .result b');
    expect(outcomes.sort()).toEqual(['bought', 'bought', 'sold out', 'sold out', 'sold out', 'sold out']);
  });

  it('says that a race is running, and dims the last one meanwhile', async () => {
    const races = await tab.holdRaces();
    await tab.button('Race again').click();
    expect(await tab.page.getByRole('status').getByText('Racing…').isVisible()).toBe(true);
    expect(await tab.isDimmed('#race')).toBe(true);

    races.finish();
    await tab.ended('#race');
    expect(await tab.text('#race .notice')).toBe('');
    expect(await tab.isDimmed('#race')).toBe(false);
  });

  it('keeps the focus through a race from the keyboard, and starts no second race meanwhile', async () => {
    const races = await tab.holdRaces();
    await tab.page.getByLabel('In stock').focus();
    for (const key of ['Tab', 'Enter', 'Enter']) await tab.page.keyboard.press(key);
    races.finish();
    await tab.ended('#race');
    expect(await tab.texts(':focus')).toEqual(['Race again']);
    expect(races.requests).toBe(2);
  });

  it('dims the results for as long as the fields hold other numbers', async () => {
    await enter(10, 4);
    expect(await tab.isDimmed('#race')).toBe(true);
    expect(await tab.text('#race .notice')).toBe('Race again to use the new numbers');
    await enter(10, 3);
    expect(await tab.isDimmed('#race')).toBe(false);

    const races = await tab.holdRaces();
    await tab.button('Race again').click();
    await enter(10, 4);
    expect(await tab.text('#race .notice')).toBe('Racing…');
    races.finish();
    await tab.ended('#race');
    expect(await tab.isDimmed('#race')).toBe(true);
  });

  it('has fields and results that agree after Back', async () => {
    await enter(4, 1);
    await tab.raceAgain();
    await tab.page.goto(`${tab.urls[0]}/jobs`);
    await tab.page.goBack();
    await tab.ended('#race');

    const buyers = await tab.page.getByLabel('Buyers').inputValue();
    const stock = await tab.page.getByLabel('In stock').inputValue();
    expect(await tab.text('#locked .score')).toContain(`of ${stock} in stock`);
    expect(await tab.texts('#locked .caller')).toHaveLength(Number(buyers));
    expect(await tab.isDimmed('#race')).toBe(false);
  });
}
