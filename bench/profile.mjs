// Takes a CPU profile of a worker, and tells where its time went.
import { writeFileSync } from 'node:fs';
import { table } from './report/markdown.mjs';
import { sum } from './report/stats.mjs';

const shortPath = (url) => url.replace(/^.*\/node_modules\/|^.*\/dist\/cjs\/|^.*\/(?=bench\/)/, '');

function owner({ url, functionName }) {
  if (url.includes('/node_modules/')) return /^(@[^/]+\/)?[^/]+/.exec(shortPath(url))[0];
  if (url.includes('/dist/cjs/')) return 'nestjs-locked';
  if (url.startsWith('node:')) return url.includes('async_') ? 'Node, async hooks' : 'Node';
  if (url) return 'the benchmark';
  return functionName.startsWith('(') ? functionName : 'native code';
}

const place = ({ functionName, url, lineNumber }) =>
  `\`${functionName || '(anonymous)'}\`${url && ` ${shortPath(url)}:${lineNumber + 1}`}`;

function top(nodes, heading, groupOf, count) {
  const hits = new Map();
  for (const { callFrame, hitCount } of nodes) {
    const group = groupOf(callFrame);
    hits.set(group, (hits.get(group) ?? 0) + hitCount);
  }
  const total = sum([...hits.values()]);
  const rows = [...hits].sort((a, b) => b[1] - a[1]).slice(0, count);
  return table(
    [heading, 'Self time'],
    rows.map(([group, n]) => [group, `${((100 * n) / total).toFixed(1)}%`]),
  );
}

export async function profiled(worker, name, run) {
  await worker.call('startProfile');
  await run();
  const profile = await worker.call('stopProfile');
  const file = `.cache/bench/${name}.cpuprofile`;
  writeFileSync(new URL(`../${file}`, import.meta.url), JSON.stringify(profile));
  const busy = profile.nodes.filter((node) => node.callFrame.functionName !== '(idle)');
  console.log(`### Profile of ${name}\n\nShares of the time that was not idle. All of it is in ${file}.\n`);
  console.log(`${top(busy, 'Package', owner, 10)}\n\n${top(busy, 'Function', place, 30)}\n`);
}
