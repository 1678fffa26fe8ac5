import type { World } from '../faults/harness';
import { addressOf, commandLine } from '../recovery/command-line';

/** Runs `doctor`. Each finding is one line, such as `'ok version Redis 7.0.15'`, with its fix at the end. */
export async function doctor(topology, ...flags: string[]) {
  const { code, out, err } = await commandLine('doctor', '--json', ...addressOf(topology), ...flags);
  expect(err).toBe('');
  const { fit, findings } = JSON.parse(out);
  expect(code).toBe(fit ? 0 : 1);
  const lines: string[] = findings.map((finding) =>
    [finding.status, finding.check, finding.text, finding.fix ?? ''].join(' ').trim(),
  );
  return { fit, text: lines.join('\n'), troubles: lines.filter((line) => !line.startsWith('ok')) };
}

/** Whether an application starts on it, if it states the eviction policy as `doctor` advises. */
export const starts = (world: World, topology) =>
  world.service(topology, { evictionPolicy: 'noeviction' }).then(
    () => true,
    () => false,
  );

export const at = (url: string) => ({ url, lockOptions: { redis: url } });
