// Draws docs/performance.svg: a panel of bars for each of the main loads, each on its own scale from zero.
import { mkdirSync, writeFileSync } from 'node:fs';
import { EARLIER, labelOf, OURS } from '../contenders.mjs';
import { resultsOf } from './results.mjs';
import { format, summary } from './stats.mjs';

const PANELS = [
  ['few-delay', 'rate'],
  ['contended-delay', 'rate'],
  ['contended-delay', 'waitP99'],
  ['serial-delay', 'rate'],
  ['parallel-delay', 'rate'],
  ['rate-limit', 'rate'],
  ['serial', 'rate'],
  ['parallel', 'rate'],
  ['contended-nohold', 'rate'],
  ['contended-nohold', 'waitMax'],
  ['express', 'rate'],
  ['fastify', 'rate'],
];
const [WIDTH, HEIGHT, MARGIN, LABEL, BAR, ROW] = [460, 198, 20, 165, 215, 22];
const REFERENCES = ['with-lock', 'interceptor', 'unlocked', 'bare-queue'];

const escape = (words) => words.replace(/[&<>]/g, (char) => `&#${char.charCodeAt(0)};`);
const text = (x, y, words, more = '') => `<text x="${x}" y="${y}" ${more}>${escape(words)}</text>`;
const colour = (entry) => (entry === OURS ? '#2a6fdb' : REFERENCES.includes(entry) ? '#dde1e6' : '#9aa4b1');

function panel({ load, field, entries }, index) {
  const bars = entries.map(([entry, { rounds }]) => ({ entry, ...summary(rounds, field) }));
  const longest = Math.max(...bars.map(({ max }) => max));
  const x = (value) => LABEL + Math.round((BAR * value) / longest);
  const better = field === 'rate' ? 'higher' : 'lower';
  const rows = bars.flatMap(({ entry, median, min, max }, row) => {
    const y = 44 + row * ROW;
    const weight = entry === OURS ? 'font-weight="bold"' : '';
    return [
      text(LABEL - 8, y + 12, labelOf(entry), `text-anchor="end" ${weight}`),
      `<rect x="${LABEL}" y="${y}" width="${Math.max(1, x(median) - LABEL)}" height="16" fill="${colour(entry)}"/>`,
      `<path d="M${x(min)} ${y + 8}H${x(max)}" stroke="#1f2328"/>`,
      text(x(max) + 6, y + 12, format(median), weight),
    ];
  });
  return [
    `<g transform="translate(${MARGIN + (index % 2) * WIDTH} ${MARGIN + Math.floor(index / 2) * HEIGHT})">`,
    text(0, 14, load.title, 'font-size="13" font-weight="bold"'),
    text(0, 32, `${load.columns[field]} (${better} is better)`, 'fill="#59636e"'),
    ...rows,
    '</g>',
  ].join('\n');
}

export function drawChart(loads, results) {
  const panels = PANELS.map(([name, field]) => {
    const load = loads.find((candidate) => candidate.name === name);
    return { load, field, entries: resultsOf(load, results).filter(([entry]) => entry !== EARLIER) };
  }).filter(({ entries }) => entries.length > 0);
  if (panels.length === 0) return;

  const [width, height] = [2 * (WIDTH + MARGIN), Math.ceil(panels.length / 2) * HEIGHT + 2 * MARGIN + 10];
  const { hardware } = panels[0].entries[0][1].run;
  const svg = [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}"`,
    ' role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">',
    '<title>nestjs-locked beside other Redis locks for Node</title>',
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...panels.map(panel),
    text(
      MARGIN,
      height - MARGIN,
      `Bars are medians and lines span the rounds. ${hardware}.`,
      'fill="#59636e"',
    ),
    '</svg>\n',
  ];
  mkdirSync(new URL('../../docs', import.meta.url), { recursive: true });
  writeFileSync(new URL('../../docs/performance.svg', import.meta.url), svg.join('\n'));
}
