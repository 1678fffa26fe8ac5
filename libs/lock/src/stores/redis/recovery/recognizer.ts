import { randomBytes } from 'node:crypto';
import type { Connection } from '../connection/connection.js';
import type { ServerIdentity } from './heartbeat.js';
import type { FailoverSign, Info } from '../connection/probe.js';
import { JOBS } from '../scripts/jobs.js';
import { LOCKS } from '../scripts/locks.js';
import { RATES } from '../scripts/rates.js';
import { RESULTS } from '../scripts/results.js';
import { type Script, script } from '../scripts/script.js';
import { SWEEP } from '../scripts/sweep.js';

const BATCH_SCRIPTS = [LOCKS, RATES, JOBS, RESULTS, SWEEP];

/** Tells whether the server behind a connection is still the one that an epoch began on. */
export class Recognizer {
  /** The batch scripts with a canary's name in their text, where the script cache is the sign. */
  private named = new Map<Script, Script>();
  private namedAfter = '';
  private deadCanary = '';

  constructor(
    private readonly connection: Connection,
    readonly sign: FailoverSign,
  ) {}

  /** The form of a batch script that only a server in the present epoch has, if that is needed. */
  namedScript(plain: Script): Script | undefined {
    return this.named.get(plain);
  }

  /** Takes a NOSCRIPT as proof of a failover, since behind one address the other shards may still have the canary. */
  scriptLost(lost: Script): void {
    if ([...this.named.values()].includes(lost)) this.deadCanary = this.namedAfter;
  }

  async recognizes(
    { run, replid, canary }: ServerIdentity,
    info: Promise<Info | undefined>,
  ): Promise<boolean> {
    if (this.sign === 'replica') return true;
    if (this.sign === 'script-cache') {
      return canary !== this.deadCanary && (await this.missing([canaryScript(canary)])).length === 0;
    }
    const { run_id = '', master_replid, master_replid2 = '' } = (await info) ?? {};
    // The replication id also changes when a first replica attaches, but only a promotion leaves a second one.
    return run === run_id && (replid === master_replid || !/[^0]/.test(master_replid2));
  }

  /** Gives the server's identity for a new epoch, and loads its canary. Pass one that it already has to keep that. */
  async mark(info: Info | undefined, canary = newName()): Promise<ServerIdentity> {
    // Where INFO is the sign, only instances with fewer permissions than this one would look for the canary.
    const loaded = this.load([canaryScript(canary)]);
    await (this.sign === 'script-cache' ? loaded : loaded.catch(() => undefined));
    return { run: info?.run_id ?? '', replid: info?.master_replid ?? '', canary };
  }

  async nameScripts(canary: string): Promise<void> {
    if (this.sign !== 'script-cache' || canary === this.namedAfter) return;
    const named = new Map(BATCH_SCRIPTS.map((plain) => [plain, script(`${plain.text}-- ${wordOf(canary)}`)]));
    await this.load([...named.values()]);
    this.named = named;
    this.namedAfter = canary;
  }

  /** Skips scripts that are cached. Loading one again just after a failover would hide that failover from others. */
  private async load(scripts: Script[]): Promise<void> {
    const missing = await this.missing(scripts);
    await Promise.all(missing.map(({ text }) => this.connection.call('script', ['load', text])));
  }

  private async missing(scripts: Script[]): Promise<Script[]> {
    const cached = (await this.connection.call('script', [
      'exists',
      ...scripts.map(({ sha }) => sha),
    ])) as number[];
    return scripts.filter((_, index) => !cached[index]);
  }
}

export function newName(): string {
  return randomBytes(8).toString('hex');
}

/** Every instance looks for this exact text, so it is part of the stored form. */
function canaryScript(canary: string): Script {
  return script(`return '${wordOf(canary)}'`);
}

function wordOf(canary: string): string {
  return canary.replace(/\W/g, '');
}
