import { isReplyError } from './connection/ioredis.js';

/** A fault in the configuration, which no retry mends. */
export class SetupError extends Error {
  constructor(message: string) {
    super(`nestjs-locked: ${message}`);
  }
}

const CERTIFICATE = /CERT|UNABLE_TO_(GET_ISSUER|VERIFY)|SELF_SIGNED/;

/** What Redis says, and what that means. The first that matches counts. */
const REFUSALS: [RegExp, string][] = [
  [
    /^(WRONGPASS|NOAUTH)|invalid (username-)?password/i,
    'Redis refused the connection: the user name or password is wrong or missing',
  ],
  [/NOPERM|can't (run this command|access)|ACL failure/, 'the Redis user lacks a permission that locks need'],
  [/DB index|SELECT is not allowed/, 'Redis has no such database'],
  [
    /compil|unknown (redis )?command|not allowed from script|scripting.* disabled|global variable|nil value/i,
    'this server cannot run the Lua scripts that locks need; use Redis 6.0 or later, or Valkey',
  ],
];

/** Says what is wrong, and what to do, if `error` means that the configuration is at fault. */
export function setupError(error: Error): SetupError | undefined {
  if (error instanceof SetupError) return error;
  if (CERTIFICATE.test(String((error as NodeJS.ErrnoException).code))) {
    return new SetupError(
      `the TLS certificate of Redis is not trusted (${error.message}). ` +
        'Give the certificate of its authority as `tls: { ca }`, and the name that it is for as `tls: { servername }`',
    );
  }
  const meaning = isReplyError(error) && REFUSALS.find(([words]) => words.test(error.message))?.[1];
  return meaning ? new SetupError(`${meaning} (${error.message})`) : undefined;
}
