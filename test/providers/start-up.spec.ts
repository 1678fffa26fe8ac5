// What cannot pass by itself fails start-up, with its cause and its fix.
import { readFileSync } from 'node:fs';
import { attempt, PATIENT, scenario } from '../faults/harness';
import { SCRIPTS } from '../support/network/gateway';
import { host } from '../support/network/ports';
import { serveTls } from '../support/servers/tls';

const POLICY = /maxmemory-policy[^]*allowEviction/;

scenario(
  'an allkeys policy is refused, unless it is allowed',
  ['enterprise', 'sharded enterprise', 'azure'],
  async (world) => {
    const provider = await world.start({ config: { 'maxmemory-policy': 'allkeys-lru' } });

    await expect(world.service(provider)).rejects.toThrow(POLICY);

    await world.granting(await world.service(provider, { allowEviction: true }));
  },
);

for (const policy of ['optimistic-volatile', 'newly-invented']) {
  scenario(`the policy ${policy} is refused by name, unless it is allowed`, ['upstash'], async (world) => {
    const provider = await world.start({ policy });

    const starting = world.service(provider);
    await expect(starting).rejects.toThrow(POLICY);
    await expect(starting).rejects.toThrow(policy);

    await world.granting(await world.service(provider, { allowEviction: true }));
  });
}

scenario(
  'a policy that the user may not read must be stated, or its risk accepted',
  ['single'],
  async (world) => {
    const config = {
      user: 'app on >secret ~* &* +@all -info',
      'maxmemory-policy': 'allkeys-lru',
      maxmemory: '16mb',
    };
    const { port } = await world.start({ config });
    const target = { lockOptions: { redis: `redis://app:secret@${host}:${port}` } };

    await expect(world.service(target)).rejects.toThrow(/INFO[^]*`evictionPolicy`[^]*allowEviction/);
    await expect(world.service(target, { evictionPolicy: 'allkeys-lru' })).rejects.toThrow(POLICY);
    await expect(world.service(target, { evictionPolicy: 'volatile' })).rejects.toThrow(
      /`evictionPolicy` must be/,
    );

    for (const stated of [{ evictionPolicy: ' Volatile-LRU\n' }, { allowEviction: true }])
      await world.granting(await world.service(target, stated));
  },
);

scenario('the policy that a server tells counts, and not the stated one', ['single'], async (world) => {
  const server = await world.start({ config: { 'maxmemory-policy': 'allkeys-lru', maxmemory: '16mb' } });

  await expect(world.service(server, { evictionPolicy: 'noeviction' })).rejects.toThrow(POLICY);
});

scenario('a server that shows neither its identity nor a replica is refused', ['upstash'], async (world) => {
  await expect(world.service(await world.start({ replicas: 0 }))).rejects.toThrow(/replica/);
});

scenario('a custom hashing policy is refused', ['sharded enterprise'], async (world) => {
  const provider = await world.start({ hashed: (key: string) => key.split(':').at(-1) });

  await expect(world.service(provider)).rejects.toThrow(/hashing policy/);
});

for (const prefix of ['lock:', '{app}:']) {
  scenario(
    `a key that the provider hashes in its own way is refused alone, under ${prefix}`,
    ['sharded enterprise'],
    async (world) => {
      const provider = await world.start({ hashed: (key: string) => /.*(\{.+\})/.exec(key)?.[1] });
      const locks = await world.service(provider, { prefix });
      await locks.withLock('first', () => {}, { wait: PATIENT });

      const keys = prefix === 'lock:' ? ['{a}{b}', '{a}'] : ['{a}', 'a'];
      const [odd, usual] = keys.map((key) => locks.withLock(key, () => 'ran', { wait: 0 }));

      await Promise.all([
        expect(usual).resolves.toBe('ran'),
        expect(odd).rejects.toMatchObject({ cause: { message: expect.stringContaining('one {hash tag}') } }),
      ]);
    },
  );
}

for (const [rights, config] of [
  ['every right', {}],
  ['no INFO', { user: 'app on >secret ~* &* +@all -info' }],
] as const) {
  scenario(`a plain URL on a Cluster is refused, for a user with ${rights}`, ['cluster'], async (world) => {
    const cluster = await world.start({ replicas: 0, config });
    const login = 'user' in config ? 'app:secret@' : '';

    // Each in turn, since one of them has the slot of any key that start-up may try.
    for (const { port } of cluster.servers) {
      const lockOptions = { redis: `redis://${login}${host}:${port}` };
      await expect(world.service({ lockOptions })).rejects.toThrow(/Cluster/);
    }
  });
}

const refusals = {
  'does not compile': "ERR Error compiling script (new function): user_script:1: unexpected symbol near '#'",
  'cannot be run at all': 'ERR This instance has Lua scripting support disabled',
  'calls what is not allowed': 'ERR This Redis command is not allowed from script',
};
for (const [fault, error] of Object.entries(refusals)) {
  scenario(`a script that ${fault} fails start-up`, ['enterprise'], async (world) => {
    const answer = (name: string) => (SCRIPTS.has(name) || name === 'script' ? new Error(error) : undefined);

    const starting = world.service(await world.start({ answer }));

    await expect(starting).rejects.toThrow(/^nestjs-locked: .*script/);
    await expect(starting).rejects.toThrow(error.slice('ERR '.length));
  });
}

scenario('a self-signed certificate fails start-up, until it is trusted', ['single'], async (world) => {
  const { url, port, ca } = world.own(await serveTls(await world.start()));

  const starting = world.service({ lockOptions: { redis: url } });
  await expect(starting).rejects.toThrow(/certificate/);
  await expect(starting).rejects.toThrow(/\bca\b/i);

  const redis = { host, port, tls: { ca: readFileSync(ca, 'utf8') } };
  expect(await attempt(await world.service({ lockOptions: { redis } }), world.key)).toBe('ran');
});
