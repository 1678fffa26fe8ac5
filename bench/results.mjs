// The raw results, by load and entry. A partial run replaces only what it measured.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';

const folder = new URL('../.cache/bench/', import.meta.url);
const file = new URL('results.json', folder);
mkdirSync(folder, { recursive: true });

export const readResults = () => (existsSync(file) ? JSON.parse(readFileSync(file, 'utf8')) : {});

export function saveResults(load, entries, run) {
  const results = readResults();
  results[load.name] ??= {};
  for (const [entry, result] of Object.entries(entries)) results[load.name][entry] = { run, ...result };
  writeFileSync(file, JSON.stringify(results, null, 1));
}

/** What is stored for a load, as [entry, result] in the load's order. */
export const resultsOf = (load, results) =>
  load.entries.map((entry) => [entry, results[load.name]?.[entry]]).filter(([, result]) => result);
