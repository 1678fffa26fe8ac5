import type { DemoPage } from './demo-page';

export function payment(tab: DemoPage) {
  beforeEach(() => tab.open());

  const charges = async (card: string) => new Set(await tab.texts(`${card} .clicks code`));

  async function pay() {
    await tab.button('Pay $20').click();
    await tab.paid();
  }

  it('charges a double click on Pay twice without @Idempotent, and once with it', async () => {
    await tab.button('Pay $20').dblclick();
    await tab.paid();
    expect(await tab.text('#unprotected .score')).toBe('$40 paid for a $20 order charged twice');
    expect(await tab.text('#idempotent .score')).toBe('$20 paid for a $20 order charged once');
    expect(await tab.texts('#unprotected .clicks b')).toEqual(['charged', 'charged again']);
    expect((await tab.texts('#idempotent .clicks b')).sort()).toEqual(['charged', 'replayed']);
    expect(tab.consoleErrors).toEqual([]);
  });

  it('charges anew for a new order', async () => {
    await pay();
    const first = await charges('#idempotent');
    await tab.button('New order').click();
    expect(await tab.texts('.clicks li')).toEqual([]);

    await pay();
    expect(await tab.texts('#idempotent .clicks b')).toEqual(['charged']);
    expect(await charges('#idempotent')).not.toEqual(first);
  });

  it("gives the server's own count when the first answer was lost", async () => {
    await tab.page.route('**/payments*', (route) => route.fetch().then(() => route.abort()));
    await pay();
    await tab.page.unrouteAll();
    await pay();
    expect(await tab.texts('#payment .score b')).toEqual(['charged twice', 'charged once']);
    expect(await tab.texts('#unprotected .clicks b')).toEqual(['not confirmed', 'charged again']);
    expect(await tab.texts('#idempotent .clicks b')).toEqual(['not confirmed', 'replayed']);
  });

  it('begins a fresh order after the demo has restarted', async () => {
    await pay();
    await tab.start();
    await pay();
    expect(await tab.texts('#payment .score b')).toEqual(['charged once', 'charged once']);
    expect(await tab.texts('.clicks b')).toEqual(['charged', 'charged']);
  });

  it('takes a held Enter for one press, and blames nothing', async () => {
    await tab.button('Pay $20').focus();
    for (let repeats = 0; repeats < 300; repeats++) await tab.page.keyboard.down('Enter');
    await tab.page.keyboard.up('Enter');
    await tab.paid();
    expect(await tab.page.getByRole('alert').allTextContents()).toEqual([]);
    expect(await tab.texts('#unprotected .clicks b')).toEqual(['charged']);

    await tab.page.keyboard.press('Enter');
    await tab.paid();
    expect(await tab.texts('#unprotected .clicks b')).toEqual(['charged', 'charged again']);
  });
}
