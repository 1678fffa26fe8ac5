// The demo's page. It runs with the package tests, so that `npm test` needs no browser.
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { type Browser, chromium, type Page } from 'playwright-core';
import { npmStart } from '../demo/npm-start';

let demo, url: string, browser: Browser, page: Page, errors: string[];

function findChromium(): string {
  const names = ['chromium', 'chromium-browser', 'google-chrome'];
  const onPath = process.env.PATH.split(delimiter).flatMap((folder) =>
    names.map((name) => join(folder, name)),
  );
  const program = process.env.CHROMIUM ?? onPath.find(existsSync);
  if (!program)
    throw new Error("Chromium is not on PATH. Install it, or set CHROMIUM to the browser's path.");
  return program;
}

beforeAll(async () => {
  browser = await chromium.launch({ executablePath: findChromium(), args: ['--disable-quic'] });
  demo = await npmStart();
  [url] = await demo.ready();
});

afterAll(async () => {
  await browser?.close();
  await demo?.ctrlC();
});

beforeEach(async () => {
  errors = [];
  page = await browser.newPage({ viewport: { width: 1200, height: 720 }, reducedMotion: 'reduce' });
  page.on('pageerror', (error) => errors.push(error.message));
  page.on('console', (message) => message.type() === 'error' && errors.push(message.text()));
  await page.goto(url);
  await raceEnded();
});

afterEach(() => page.close());

const raceEnded = () => page.locator('button:enabled').waitFor();
const score = (section: string) => page.locator(`${section} .score`).textContent();

/** The bars of buyers in checkout, as drawn, from left to right. */
async function checkouts(section: string) {
  const bars = await page.locator(`${section} .track i:not(.waiting)`).all();
  return (await Promise.all(bars.map((bar) => bar.boundingBox()))).sort((a, b) => a.x - b.x);
}
const overlap = (bars) => bars.some((bar, i) => i > 0 && bar.x + 1 < bars[i - 1].x + bars[i - 1].width);

describe('the demo page', () => {
  it('shows on opening that buyers oversell without the lock and take turns with it', async () => {
    expect(await score('#unlocked')).toMatch(/^\d+ sold of 3 in stock \d oversold$/);
    expect(await score('#locked')).toBe('3 sold of 3 in stock none oversold');
    expect(await checkouts('#locked')).toHaveLength(10);
    expect(overlap(await checkouts('#unlocked'))).toBe(true);
    expect(overlap(await checkouts('#locked'))).toBe(false);
    expect(new Set(await page.locator('#locked .buyer em').allTextContents())).toEqual(new Set(['A', 'B']));
    expect(errors).toEqual([]);
  });

  it('races again with other numbers', async () => {
    await page.getByLabel('Buyers').fill('6');
    await page.getByLabel('In stock').fill('2');
    await page.getByRole('button', { name: 'Race again' }).click();
    await raceEnded();
    expect(await score('#locked')).toBe('2 sold of 2 in stock none oversold');
    expect(await page.locator('#locked .result b').allTextContents()).toHaveLength(6);
    expect(await page.locator('#locked .result b', { hasText: 'sold out' }).count()).toBe(4);
  });

  it('fits a phone', async () => {
    await page.setViewportSize({ width: 375, height: 700 });
    expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(375);
  });

  it("shows the server's reason, as text, when a race fails", async () => {
    await page.route('**/race?*', (route) =>
      route.fulfill({ status: 503, json: { message: '<b>No</b> Redis' } }),
    );
    await page.getByRole('button', { name: 'Race again' }).click();
    await raceEnded();
    expect(await page.getByRole('alert').textContent()).toBe('The race did not finish: <b>No</b> Redis');
  });
});
