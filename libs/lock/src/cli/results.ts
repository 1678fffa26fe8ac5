// The commands on remembered results. They never show a body.
import { once } from 'node:events';
import ms from 'ms';
import { printable } from '../core/log.js';
import type { LockService } from '../nest/lock.service.js';
import { type ListedResult, resultsOf } from '../recipes/idempotent/results.js';

/** Prints each result as it is found, since there may be millions. */
export async function printResults(locks: LockService, start: string, json: boolean): Promise<void> {
  // A reader such as `head` closes the pipe when it has had enough.
  process.stdout.on('error', ({ code }: NodeJS.ErrnoException) => process.exit(code === 'EPIPE' ? 0 : 1));
  let count = 0;
  for await (const result of locks.listResults(start)) {
    const first = count++ === 0;
    if (json) await print((first ? '[' : ',') + printable(JSON.stringify(result)));
    else await print(`${first ? line('STATUS', 'SIZE', 'TIME LEFT', 'KEY') : ''}${row(result)}`);
  }
  const none = start ? `No result's key begins with "${printable(start)}".` : 'No results are remembered.';
  if (count === 0) await print(`${json ? '[]' : none}\n`);
  else if (json) await print(']\n');
}

/** For `show`: the result that a key names, if any. */
export async function findResult(
  locks: LockService,
  key: string,
): Promise<{ result: ListedResult; text: string } | undefined> {
  try {
    for await (const result of resultsOf(locks.manager, key)) {
      const text = ` It names a remembered result, for another ${ms(result.expiresIn)}. See \`results\` and \`forget\`.`;
      return { result, text };
    }
  } catch {
    // A quorum keeps no results, and a hint must not fail the command.
  }
  return undefined;
}

function row({ status, size, expiresIn, key }: ListedResult): string {
  return line(String(status ?? '-'), String(size), ms(expiresIn), printable(key));
}

function line(status: string, size: string, timeLeft: string, key: string): string {
  return `${status.padEnd(8)}${size.padEnd(9)}${timeLeft.padEnd(11)}${key}\n`;
}

async function print(text: string): Promise<void> {
  if (!process.stdout.write(text)) await once(process.stdout, 'drain');
}
