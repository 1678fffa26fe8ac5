// Writes the measured tables into docs/performance.md. Each replaces the table that follows its `<!-- name -->`.
import { readFileSync, writeFileSync } from 'node:fs';
import { EARLIER, labelOf, OURS } from '../contenders.mjs';
import { table } from './markdown.mjs';
import { pairRatios } from './ratios.mjs';
import { format, median, summary } from './stats.mjs';

const PAGE = new URL('../../docs/performance.md', import.meta.url);
/** The major versions of Node for the page's main tables, and for its one table about an older one. */
const [HEADLINE, OLDER] = ['node26', 'node20'];

const LOCK_PEERS = ['redis-semaphore', 'redlock', 'verrou', 'set-nx'];
const PEERS = [...LOCK_PEERS, 'rate-limiter-flexible', 'bottleneck', 'nest-redlock', 'node-idempotency'];

const LATENCIES = {
  'serial-delay': 'A lock',
  'two-keys-delay': 'Two free keys',
  'twenty-keys-delay': 'Twenty free keys',
  'idempotent-first-delay-fastify': 'A first idempotent run',
  'idempotent-replay-delay-fastify': 'A replay',
  'idempotent-locked-delay-fastify': '`@Idempotent` with `@Locked`',
  'job-delay': 'A run-once job',
  'three-limits-delay': 'Three rate limits',
};

/** A load, its row's name, and the field if that is not the rate. */
const LOCKS = [
  ['few-delay', '1 ms: 4 callers, one key'],
  ['contended-delay', '1 ms: 64 callers, one key'],
  ['contended-delay', 'Their p99 wait, ms', 'waitP99'],
  ['serial-delay', '1 ms: one caller'],
  ['cold-delay', '1 ms: one caller, cold'],
  ['parallel-delay', '1 ms: 256 callers'],
  ['serial', 'One caller'],
  ['parallel', '256 callers'],
  ['contended-nohold', '64 callers, one key, no hold'],
  ['contended-nohold', 'Their p99 wait, ms', 'waitP99'],
  ['serial-replica', 'A replica: one caller'],
  ['parallel-replica', 'A replica: 256 callers'],
  ['serial-cluster', 'Cluster: one caller'],
  ['parallel-cluster', 'Cluster: 256 callers'],
];

const OTHERS = {
  express: '`@Locked`, Express',
  fastify: '`@Locked`, Fastify',
  'idempotent-first-express': 'First runs, Express',
  'idempotent-first-fastify': 'First runs, Fastify',
  'idempotent-replay-express': 'Replays, Express',
  'idempotent-replay-fastify': 'Replays, Fastify',
  'rate-limit': '`rateLimit`',
  pace: '`pace`, 8 at once',
};

const ON_OLDER_NODE = {
  'serial-delay': '1 ms: one caller',
  'cold-delay': '1 ms: one caller, cold',
  'rate-limit': '`rateLimit`',
};

const middle = (result, field = 'rate') => result && summary(result.rounds, field).median;
const shown = (value) => (value ? format(value) : '');
const bestPeer = (load) =>
  PEERS.filter((name) => load[name]).sort((one, other) => middle(load[other]) - middle(load[one]))[0];
const peerLabel = (load) => (bestPeer(load) ? labelOf(bestPeer(load)) : '');

/** Rates from different runs do not compare. */
const ranWithOurs = (load, other) => load[other]?.run.date === load[OURS].run.date;

function toPeer(load) {
  const peer = bestPeer(load);
  return ranWithOurs(load, peer) ? (middle(load[OURS]) / middle(load[peer])).toFixed(2) : '';
}

function toEarlier(load) {
  const paired = ranWithOurs(load, EARLIER) && load[EARLIER].pairs;
  return paired ? median(pairRatios(load[EARLIER], 'rate')).toFixed(2) : '';
}

const RATIOS = ['Ratio', 'To 0.2.0'];
const ratios = (load) => [toPeer(load), toEarlier(load)];

/** Each has its `rows`, the Node whose results it shows, its `head` after the first cell, and the `cells` of a row. */
const TABLES = {
  latency: {
    node: HEADLINE,
    rows: Object.entries(LATENCIES),
    head: ['nestjs-locked, ms', 'Fastest peer', 'Its time, ms', 'Rate to 0.2.0'],
    cells: (load) => [
      shown(1000 / middle(load[OURS])),
      peerLabel(load),
      shown(1000 / middle(load[bestPeer(load)])),
      toEarlier(load),
    ],
  },
  locks: {
    node: HEADLINE,
    rows: LOCKS,
    head: [...[OURS, ...LOCK_PEERS].map(labelOf), ...RATIOS],
    cells: (load, field) => [
      ...[OURS, ...LOCK_PEERS].map((name) => shown(middle(load[name], field))),
      ...(field ? ['', ''] : ratios(load)),
    ],
  },
  others: {
    node: HEADLINE,
    rows: Object.entries(OTHERS),
    head: [labelOf(OURS), 'Peer', ...RATIOS],
    cells: (load) => [shown(middle(load[OURS])), peerLabel(load), ...ratios(load)],
  },
  'older-node': {
    node: OLDER,
    rows: Object.entries(ON_OLDER_NODE),
    head: [labelOf(OURS), 'Ratio'],
    cells: (load) => [shown(middle(load[OURS])), toPeer(load)],
  },
};

/** `all` has the results of each Node. A table stays as it is unless all its loads have been measured. */
export function fillPage(all) {
  let page = readFileSync(PAGE, 'utf8');
  for (const [name, { node, rows, head, cells }] of Object.entries(TABLES)) {
    const results = all[node] ?? {};
    const missing = rows.map(([load]) => load).filter((load) => !results[load]?.[OURS]);
    if (missing.length > 0) {
      console.error(`The table "${name}" still needs, on ${node}: ${[...new Set(missing)].join(',')}`);
      continue;
    }
    const body = rows.map(([load, label, field]) => [label, ...cells(results[load], field)]);
    const text = table([node.replace('node', 'Node '), ...head], body);
    page = page.replace(
      new RegExp(`(<!-- ${name} -->\\n)(\\n(\\|.*\\n)+)?`),
      (_, mark) => `${mark}\n${text}\n`,
    );
  }
  writeFileSync(PAGE, page);
}
