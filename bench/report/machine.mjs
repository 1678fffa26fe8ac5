import { readFileSync } from 'node:fs';
import os from 'node:os';

const versionOf = (folder) => (name) => {
  const file = new URL(`../${folder}/node_modules/${name}/package.json`, import.meta.url);
  return `${name} ${JSON.parse(readFileSync(file, 'utf8')).version}`;
};

/** The hardware and the versions, in words. */
export function describeMachine(redisVersion) {
  const peers = Object.keys(
    JSON.parse(readFileSync(new URL('../package.json', import.meta.url))).dependencies,
  );
  const memory = Math.round(os.totalmem() / 2 ** 30);
  const cores = `${os.availableParallelism()} cores (${os.cpus()[0].model}, ${os.arch()})`;
  return {
    node: process.versions.node,
    hardware: `${cores}, ${memory} GiB, ${os.type()}, Node ${process.versions.node}, Redis ${redisVersion}`,
    packages: [...['ioredis', '@nestjs/core'].map(versionOf('..')), ...peers.map(versionOf('.'))].join(', '),
  };
}
