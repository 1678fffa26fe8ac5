// What follows the `|` in a placeholder. A key shows in Redis, logs, spans and the command line, so no secret may.
import { createHash } from 'node:crypto';

const CREDENTIAL =
  /auth(?!or\b)|cookie|token|secret|passw|passphrase|credential|session|signature|jwt|(api|app|access|client|private|license|subscription)[-_]?key/i;

/** `text` is the placeholder with its braces, and `header` is the name of the header that it reads, if any. */
export function filterOf(text: string, header = ''): (value: string) => string {
  const [source, ...filters] = text.slice(1, -1).split('|');
  const filter = filters.join('|').trim().toLowerCase();
  if (filter === 'hash') return digest;
  if (filters.length > 0 && filter !== 'plain')
    throw new TypeError(`nestjs-locked: the placeholder ${text} may end only in |hash or |plain`);
  // Hashing it unasked would give old and new instances different keys during a deploy.
  if (filters.length === 0 && CREDENTIAL.test(header) && !/idempoten/i.test(header)) {
    const better = /^authorization$/i.test(header)
      ? 'Use {user.id} if you can, since a client can spell one token in many ways, and each gets a key of its own. '
      : '';
    throw new TypeError(
      `nestjs-locked: ${text} looks like a credential, which would show in Redis, logs and traces. ${better}` +
        `Write {${source}|hash} to put a digest in the key. Old and new instances will not share that key during ` +
        `the deploy. Write {${source}|plain} to keep the key as it is`,
    );
  }
  return (value) => value;
}

/** The first 128 bits of its SHA-256, in hex. */
function digest(value: string): string {
  return createHash('sha256').update(value).digest('hex').slice(0, 32);
}
