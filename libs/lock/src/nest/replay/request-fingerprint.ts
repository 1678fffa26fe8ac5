// What a duplicate of a decorated method's call must repeat. Files and raw bodies are known by a digest of their bytes.
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import type { IncomingMessage } from 'node:http';
import {
  digest,
  type Fingerprint,
  fingerprintOf,
  fingerprintOfJson,
} from '../../recipes/idempotent/fingerprint.js';
import type { Call, DecoratedMethod } from '../decorators/policy.js';
import { routeArguments } from '../nest-metadata.js';
import type { FrameworkRequest } from '../request/incoming.js';
import { StreamedBody } from './streamed-body.js';

interface MulterFile {
  readonly fieldname?: string;
  readonly originalname?: string;
  readonly mimetype?: string;
  readonly buffer?: unknown;
  readonly destination?: string;
  readonly path?: string;
}

/** A field or file that @fastify/multipart has attached to the body. */
interface FormPart {
  readonly fields?: unknown;
  readonly filename?: string;
  readonly mimetype?: string;
  readonly value?: unknown;
  toBuffer?(): Promise<Buffer>;
}

/** With `clientsKey`, the key comes from a header, and the client may have used it for another request. */
export function fingerprinter(
  method: DecoratedMethod,
  given: unknown,
  clientsKey: boolean,
): (call: Call) => Fingerprint | Promise<Fingerprint> {
  const payloads = routeArguments(method).filter(({ source }) => source === 'body');

  if (given === false || (given == null && !clientsKey)) return () => fingerprintOf(undefined);
  if (given != null) {
    return async (call) => {
      const value: unknown = typeof given === 'function' ? await given(...call.args) : given;
      return fingerprintOf(value, clientsKey ? [...urlOf(call), call.alias] : []);
    };
  }
  return async (call) => {
    const { request = {}, http, args, alias } = call;
    const isParsedForm = isForm(request) && !Buffer.isBuffer(request.body);
    const content = isParsedForm ? await formOf(request, http?.raw.req) : [digestIfBytes(request.body ?? {})];
    const sent = [...urlOf(call), content];
    if (http) return fingerprintOfJson([...sent, []]);
    // One GraphQL request can call several resolvers, and each several times.
    return fingerprintOf(
      [...sent, [String(method.name), ...payloads.map(({ index }) => args[index])]],
      alias,
    );
  };
}

function urlOf({ request = {} }: Call): unknown[] {
  const { method, url, originalUrl = url, query } = request;
  return [method, originalUrl?.split('?')[0], query ?? {}];
}

/** Call it before multer reads the request, since it may put a file where nothing here can read it. */
export function watchForm(request: IncomingMessage): void {
  if (isForm(request)) StreamedBody.of(request);
}

async function formOf(request: FrameworkRequest, raw: IncomingMessage | undefined): Promise<unknown> {
  const { body, file, files } = request;
  const fields: Record<string, unknown> = Object.create(null);
  for (const [name, parts] of Object.entries(body ?? {}))
    fields[name] = await Promise.all([parts].flat().map((part: FormPart) => describePart(part, body)));
  const uploads: unknown[] = [];
  // `files` is a list, or a list for each field. On Fastify both are methods.
  for (const upload of [file, ...Object.values(files ?? {}).flat()]) {
    if (!upload || typeof upload !== 'object') continue;
    const described = await describeFile(upload);
    if (!described) return formAsSent(raw);
    uploads.push(described);
  }
  return [fields, uploads];
}

function isForm({ headers }: Pick<FrameworkRequest, 'headers'>): boolean {
  return /^multipart\//i.test(headers?.['content-type'] ?? '');
}

function formAsSent(raw: IncomingMessage | undefined): string {
  const sent = raw && StreamedBody.digestOf(raw);
  if (sent) return sent;
  throw new TypeError(
    'nestjs-locked: @Idempotent cannot compare an upload that middleware has stored elsewhere. ' +
      'Read it with an interceptor such as FileInterceptor, or give a `fingerprint`',
  );
}

function digestIfBytes(value: unknown): unknown {
  return Buffer.isBuffer(value) ? digest(value) : value;
}

async function describePart(part: FormPart | undefined, body: unknown): Promise<unknown> {
  if (!part || part.fields !== body) return digestIfBytes(part);
  return [part.filename, part.mimetype, digestIfBytes(part.value ?? (await part.toBuffer?.()))];
}

/** Gives nothing if its bytes are out of reach. Leaves out its stored name, which is new for each request. */
async function describeFile(file: MulterFile): Promise<unknown> {
  const { fieldname, originalname, mimetype, buffer, destination, path } = file;
  const onDisk = destination !== undefined && path;
  const bytes = onDisk ? await digestOnDisk(path) : Buffer.isBuffer(buffer) && digest(buffer);
  return bytes && [fieldname, originalname, mimetype, bytes];
}

/** Gives nothing if a pipe has moved the file. */
async function digestOnDisk(path: string): Promise<string | undefined> {
  const hash = createHash('sha256');
  try {
    for await (const chunk of createReadStream(path)) hash.update(chunk as Buffer);
  } catch (error) {
    if ((error as { code?: string }).code === 'ENOENT') return undefined;
    throw error;
  }
  return hash.digest('base64url');
}
