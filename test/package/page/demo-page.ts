import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { Redis } from 'ioredis';
import { type Browser, chromium, type Page } from 'playwright-core';
import { npmStart } from '../../demo/npm-start';
import { reservePort } from '../../support/network/ports';

/** The running demo, and the present test's tab. */
export class DemoPage {
  demo: Awaited<ReturnType<typeof npmStart>>;
  /** Of instance A, which serves the page, and instance B. */
  urls: string[];
  redis: Redis;
  page: Page;
  consoleErrors: string[];

  /** Starts the demo, or starts it again at the same address. */
  async start(port = new URL(this.urls[0]).port) {
    await this.stop();
    this.demo = await npmStart({ env: { PORT: port } });
    this.urls = await this.demo.ready();
    this.redis = new Redis(/redis:\/\/\S+/.exec(this.demo.output)[0], { disconnectTimeout: 0 });
  }

  async stop() {
    this.redis?.disconnect();
    await this.demo?.ctrlC();
  }

  /** Opens the page, and waits for the race that it starts by itself. */
  async open() {
    await this.page.goto(this.urls[0]);
    await this.ended('#race');
  }

  button = (name: string) => this.page.getByRole('button', { name });
  text = (selector: string) => this.page.locator(selector).textContent();
  texts = (selector: string) => this.page.locator(selector).allTextContents();
  ended = (panel: string) => this.page.locator(`${panel} [aria-busy=false]`).waitFor();

  async raceAgain() {
    await this.button('Race again').click();
    await this.ended('#race');
  }

  async sendBurst() {
    await this.button('Send ten calls').click();
    await this.ended('#burst');
  }

  /** Waits until every click on Pay has its outcome. */
  paid = () => this.page.getByText('paying…').first().waitFor({ state: 'detached' });

  /** Keeps the page's races on their way until `finish` is called. */
  async holdRaces() {
    const held = { requests: 0, finish: undefined as () => void };
    const finished = new Promise<void>((resolve) => (held.finish = resolve));
    await this.page.route('**/race?*', async (route) => {
      held.requests++;
      await finished;
      await route.continue();
    });
    return held;
  }

  async isDimmed(panel: string) {
    const opacity = `getComputedStyle(document.querySelector('${panel} .results')).opacity`;
    return Number(await this.page.evaluate(opacity)) < 0.6;
  }

  /** Where these elements are drawn, from left to right. */
  async boxes(selector: string) {
    const boxes = await this.page
      .locator(selector)
      .evaluateAll((nodes) => nodes.map((node) => node.getBoundingClientRect().toJSON()));
    return (boxes as { left: number; right: number; width: number }[]).sort((a, b) => a.left - b.left);
  }
}

/** Starts one browser and one demo for the calling file, and a new tab for each of its tests. */
export function useDemoPage(): DemoPage {
  const shared = new DemoPage();
  let browser: Browser;
  let reserved: Awaited<ReturnType<typeof reservePort>>;

  beforeAll(async () => {
    browser = await chromium.launch({ executablePath: findChromium(), args: ['--disable-quic'] });
    reserved = await reservePort();
    await shared.start(String(reserved.port));
  });

  afterAll(async () => {
    await browser?.close();
    await shared.stop();
    reserved?.release();
  });

  beforeEach(async () => {
    const errors = (shared.consoleErrors = []);
    shared.page = await browser.newPage({ viewport: { width: 1200, height: 720 }, reducedMotion: 'reduce' });
    shared.page.on('pageerror', (error) => errors.push(error.message));
    shared.page.on('console', (message) => message.type() === 'error' && errors.push(message.text()));
  });

  afterEach(() => shared.page.close());

  return shared;
}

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
