import { scenario } from '../faults/harness';
import { doctor, starts } from '../cli/doctor';
import { SCRIPTS } from '../support/network/gateway';
import { RENTED } from './kinds';

const TRAITS = {
  enterprise: /one server[^]*ok failover .*script cache/,
  'sharded enterprise': /shards behind one address/,
  elasticache: /warn eviction [^]*warn wake-ups .*PUBLISH/,
  upstash: /ok failover .*until a replica has it/,
  azure: /ok version Redis 6\.0/,
};

scenario('doctor finds a rented Redis fit, and says what is particular to it', RENTED, async (world) => {
  // ElastiCache Serverless does not tell its eviction policy.
  const flags = world.kind === 'elasticache' ? ['--allow-eviction'] : [];
  expect(await doctor(await world.start(), ...flags)).toMatchObject({
    fit: true,
    text: expect.stringMatching(TRAITS[world.kind]),
  });
});

const noScripts = (name: string) =>
  SCRIPTS.has(name) || name === 'script'
    ? new Error('ERR This instance has Lua scripting support disabled')
    : undefined;

for (const [fault, kind, options, finding] of [
  ['evicts any key', 'upstash', { policy: 'optimistic-volatile' }, /^fail eviction optimistic-volatile/],
  ['shows no failover', 'upstash', { replicas: 0 }, /^fail failover .*give it a replica/],
  ['runs no scripts', 'enterprise', { answer: noScripts }, /^fail version .*Lua/],
] as const) {
  scenario(`doctor fails, as start-up does, on a server that ${fault}`, [kind], async (world) => {
    const provider = await world.start(options);

    expect(await doctor(provider)).toMatchObject({ fit: false, troubles: [expect.stringMatching(finding)] });
    expect(await starts(world, provider)).toBe(false);
  });
}
