import { sleep } from './wait';

/** Work that takes a moment, and counts how often it ran and how often beside another run. */
export function watchedWork() {
  const seen = { runs: 0, overlaps: 0 };
  let inside = 0;
  async function work() {
    seen.runs++;
    if (inside++ > 0) seen.overlaps++;
    await sleep(15);
    inside--;
  }
  return { seen, work };
}
