#!/usr/bin/env node
import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { Logger } from '@nestjs/common';
import { describe, printable } from '../core/log.js';
import { EVICTION_POLICIES, type EvictionPolicy } from '../stores/redis/connection/eviction.js';
import { COMMANDS, type Output } from './commands.js';
import { connect } from './connect.js';
import { doctor } from './doctor.js';
import { printResults } from './results.js';
import { watch } from './watch.js';

const HELP = `Usage: nestjs-locked <command> [options]

  ls [START]        list the locks in use, or those whose key begins with START
  show KEY          show who holds a lock and who waits, or what a limited or paced key has used
  release KEY       tell its holders to stop; it passes on when they leave or their lease ends
  jobs [START]      list the last run of each job, or of those whose key begins with START
  results [START]   list the remembered results, or those whose key begins with START
  forget KEY        forget a result, so that the next call with its key runs again
  doctor            say whether this Redis is fit for locks, and how to mend it if not

  --url URL         the Redis server, or any node of a Cluster (default: REDIS_URL);
                    give it once for each server of a quorum
  --sentinel NAME   the URLs are Sentinels', and NAME is their primary's
  --prefix TEXT     the application's key prefix (default: lock:)
  --ca FILE         use TLS, and trust the certificates in FILE
  --watch           with ls or jobs: keep the table up to date, until Ctrl-C
  --allow-eviction  with doctor: the application sets allowEviction
  --eviction-policy NAME
                    with doctor: the application's evictionPolicy
  --json            print JSON
  --help            print this`;

async function main(): Promise<void> {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      url: { type: 'string', multiple: true },
      sentinel: { type: 'string' },
      prefix: { type: 'string', default: 'lock:' },
      ca: { type: 'string' },
      watch: { type: 'boolean' },
      'allow-eviction': { type: 'boolean', default: false },
      'eviction-policy': { type: 'string' },
      json: { type: 'boolean', default: false },
      help: { type: 'boolean', short: 'h' },
    },
  });
  if (values.help || positionals.length === 0) return console.log(HELP);
  const [name, key] = [positionals[0].toLowerCase(), positionals[1]];
  checkUsage(positionals, values.watch);
  const urls = values.url ?? [process.env.REDIS_URL ?? ''];
  if (!urls[0].trim()) throw new Error('give --url, or set REDIS_URL');

  Logger.overrideLogger(false);
  const ca = values.ca === undefined ? undefined : readFileSync(values.ca);
  const place = { urls, prefix: values.prefix, sentinel: values.sentinel, ca };
  const print = ({ data, text, failed }: Output): void => {
    console.log(values.json ? printable(JSON.stringify(data)) : text);
    if (failed) process.exitCode = 1;
  };
  if (name === 'doctor') {
    const evictionPolicy = policyNamed(values['eviction-policy']);
    return print(await doctor(place, { allowEviction: values['allow-eviction'], evictionPolicy }));
  }

  const locks = await connect(place);
  try {
    const run = (): Promise<Output> => COMMANDS[name](locks, key, place.prefix);
    if (name === 'results') await printResults(locks, key ?? '', values.json);
    else if (values.watch) await watch(run, values.json);
    else print(await run());
  } finally {
    await locks.close();
  }
}

function policyNamed(text: string | undefined): EvictionPolicy | undefined {
  const policy = EVICTION_POLICIES.find((each) => each === text?.trim().toLowerCase());
  if (policy || text === undefined) return policy;
  throw new Error(`--eviction-policy must be one of ${EVICTION_POLICIES.join(', ')}`);
}

function checkUsage([command, key, ...extra]: string[], watches = false): void {
  const name = command.toLowerCase();
  const lists = name === 'ls' || name === 'jobs';
  const misuse = (why: string): Error => new Error(`${why}; see --help`);
  const printsItself = name === 'doctor' || name === 'results';
  if (!printsItself && !Object.hasOwn(COMMANDS, name)) throw misuse(`there is no command "${command}"`);
  if (name === 'doctor' && key !== undefined) throw misuse('doctor takes no key');
  const needsKey = !printsItself && !lists;
  if (extra.length > 0 || (needsKey && !key)) throw misuse(`${name} takes one key`);
  if (watches && !lists) throw misuse('--watch goes with ls or jobs');
}

main().catch((error: unknown) => {
  console.error(`nestjs-locked: ${printable(describe(error).replace(/^nestjs-locked: /, ''))}`);
  process.exitCode = 1;
});
