// The raw results, by Node's major version, load and entry. A partial run replaces only what it measured.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { EARLIER } from '../contenders.mjs';

const folder = new URL('../../.cache/bench/', import.meta.url);
const file = new URL('results.json', folder);
mkdirSync(folder, { recursive: true });

const THIS_NODE = `node${parseInt(process.versions.node)}`;

export const readAll = () => (existsSync(file) ? JSON.parse(readFileSync(file, 'utf8')) : {});

/** Those of the Node that is running. */
export const readResults = () => readAll()[THIS_NODE] ?? {};

export const resultsOfEachNode = () =>
  Object.entries(readAll()).flatMap(([name, results]) => (/^node\d+$/.test(name) ? [results] : []));

export function saveResults(load, entries, run) {
  const results = readResults();
  results[load.name] ??= {};
  for (const [entry, result] of Object.entries(entries)) results[load.name][entry] = { run, ...result };
  writeFileSync(file, JSON.stringify({ ...readAll(), [THIS_NODE]: results }, null, 1));
}

/** What is stored for a load, as [entry, result] in the load's order. */
export const resultsOf = (load, results) =>
  [...load.entries, EARLIER]
    .map((entry) => [entry, results[load.name]?.[entry]])
    .filter(([, result]) => result);
