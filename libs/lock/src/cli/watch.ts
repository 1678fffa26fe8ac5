import { now, orAfter, sleep } from '../core/time/clock.js';
import { describe, printable } from '../core/log.js';
import type { Output } from './commands.js';

const EVERY = 1000;
const PATIENCE = 3000;
const [HOME, CLEAR_BELOW, NO_WRAP, WRAP] = ['\x1b[H', '\x1b[J', '\x1b[?7l', '\x1b[?7h'];

/** Shows what `look` gives, again and again, until the reader has gone. Ctrl-C has nothing to undo. */
export async function watch(look: () => Promise<Output>, json: boolean): Promise<void> {
  let reading = true;
  process.stdout.on('error', () => (reading = false));
  const redraws = process.stdout.isTTY && process.env.TERM !== 'dumb';
  const show = ({ data, text }: Output): void => {
    const frame = `${new Date().toISOString()}\n${text}`;
    if (json) process.stdout.write(`${printable(JSON.stringify(data))}\n`);
    else process.stdout.write(redraws ? screen(frame) : `${frame}\n\n`);
  };

  while (reading) {
    const start = now();
    const looking = look().catch((error: unknown) => trouble(describe(error)));
    // A slow look replaces the old table with a notice, or the reader would take that table for the present one.
    let output: Output | undefined;
    while (reading && !(output = await orAfter(looking, PATIENCE, undefined))) {
      show(trouble(`Redis has not finished answering in ${Math.round((now() - start) / 1000)} s`));
    }
    if (output) show(output);
    // Each look scans Redis, so a large one is looked at less often.
    await sleep(output?.failed ? EVERY : Math.min(Math.max(EVERY, 4 * (now() - start)), 10 * EVERY));
  }
}

function trouble(error: string): Output {
  return { data: { error }, text: `${printable(error)}. Still trying.`, failed: true };
}

/** Redraws the terminal. What does not fit is cut off, so that the longest queues stay in view. */
function screen(frame: string): string {
  const lines = frame.split('\n');
  const room = Math.max((process.stdout.rows || 24) - 1, 2);
  const shown =
    lines.length > room ? [...lines.slice(0, room - 1), `and ${lines.length - room + 1} more`] : lines;
  return `${HOME}${CLEAR_BELOW}${NO_WRAP}${shown.join('\n')}${WRAP}\n`;
}
