import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { Controller, Post, Req, UploadedFile, UseInterceptors } from '@nestjs/common';
import { AnyFilesInterceptor, FileFieldsInterceptor, FileInterceptor } from '@nestjs/platform-express';
import { Idempotent } from 'nestjs-locked';
import { BodyDigest } from '../../../libs/lock/src/nest/replay/body-digest';
import { logged, platforms, startApp } from '../harness';

const KEY = 'upload:{ip}:{header.idempotency-key}';
const dest = mkdtempSync(join(tmpdir(), 'uploads-'));
afterAll(() => rmSync(dest, { recursive: true }));

let runs: number;
beforeEach(() => void (runs = 0));

/** Several chunks long. Two of them differ only in the last byte. */
const file = (last: string) => Buffer.from('x'.repeat(300_000) + last);

/** A storage engine that streams to another service. */
const elsewhere = {
  _handleFile: (_request, { stream }, done) =>
    void buffer(stream).then(({ length }) => done(null, { size: length, location: Math.random() })),
  _removeFile: (_request, _file, done) => done(null),
};

@Controller()
class Uploads {
  @Post('memory')
  @UseInterceptors(FileInterceptor('file'))
  @Idempotent(KEY)
  async memory() {
    return { run: ++runs };
  }
  @Post('disk')
  @Idempotent(KEY)
  @UseInterceptors(FileInterceptor('file', { dest }))
  async disk() {
    return { run: ++runs };
  }
  @Post('list')
  @UseInterceptors(AnyFilesInterceptor({ dest }))
  @Idempotent(KEY)
  async list() {
    return { run: ++runs };
  }
  @Post('fields')
  @UseInterceptors(FileFieldsInterceptor([{ name: 'file' }]))
  @Idempotent(KEY)
  async fields() {
    return { run: ++runs };
  }
  @Post('moved')
  @UseInterceptors(FileInterceptor('file', { dest }))
  @Idempotent(KEY)
  async moved(@UploadedFile({ transform: ({ path }) => (rmSync(path), 'moved') }) upload: string) {
    return { run: ++runs, upload };
  }
  @Post('elsewhere')
  @UseInterceptors(FileInterceptor('file', { storage: elsewhere }))
  @Idempotent(KEY)
  async elsewhere() {
    return { run: ++runs };
  }
  @Post('parsed')
  @Idempotent(KEY)
  async parsed() {
    return { run: ++runs };
  }
  @Post('reads')
  @Idempotent(KEY)
  async reads(@Req() request) {
    return { run: ++runs, length: (await buffer(request.raw ?? request)).length };
  }
  @Post('peeks')
  @Idempotent(KEY)
  async peeks(@Req() request) {
    const raw = request.raw ?? request;
    await new Promise((resolve) => raw.once('data', resolve));
    return { run: ++runs };
  }
}

async function start(platform: (typeof platforms)[number], setup?: (app) => unknown) {
  const { http } = await startApp({ platform, controllers: [Uploads], setup });
  return (path: string) => http.post(path).set('Idempotency-Key', 'k');
}

async function expectOnlyTheSameReplayed(upload: (content: Buffer) => any) {
  const { text } = await upload(file('a')).expect(201);
  await upload(file('a')).expect(201, text).expect('Idempotent-Replayed', 'true');
  for (const other of ['b', 'aa', '']) await upload(file(other)).expect(422, /IDEMPOTENCY_MISMATCH/);
  expect(runs).toBe(1);
}

it.each(['/memory', '/disk', '/list', '/fields', '/moved', '/elsewhere'])(
  "another of multer's files gets 422 on %s",
  async (path) => {
    const post = await start('express');
    await expectOnlyTheSameReplayed((content) => post(path).attach('file', content, 'a.txt'));
    await post(path).attach('file', file('a'), 'b.txt').expect(422);
  },
);

async function expectAnyOrderReplayed(post: () => any) {
  const { text } = await post()
    .field('tag', 'x')
    .field('tag', 'y')
    .attach('file', file('a'), 'a.txt')
    .expect(201);
  await post().attach('file', file('a'), 'a.txt').field('tag', 'x').field('tag', 'y').expect(201, text);
  await post().field('tag', 'x').attach('file', file('a'), 'a.txt').field('tag', 'y').expect(201, text);
  await post().field('tag', 'y').field('tag', 'x').attach('file', file('a'), 'a.txt').expect(422);
  expect(runs).toBe(1);
}

it.each(['/disk', '/moved', '/elsewhere'])(
  'fields may come in any order on %s, but not a list',
  async (path) => {
    const post = await start('express');
    await expectAnyOrderReplayed(() => post(path));
  },
);

it("a form's digest does not depend on how it was cut into chunks, nor does that of its start", () => {
  const form = (boundary: string, fields: string[]) =>
    Buffer.from(
      fields
        .map((name) => `--${boundary}\r\nContent-Disposition: form-data; name="${name}"\r\n\r\n${name}\r\n`)
        .join('') + `--${boundary}--\r\n`,
    );
  const digestOf = (boundary: string, fields: string[], size: number, limit = Infinity) => {
    const [bytes, digest] = [form(boundary, fields), Object.assign(new BodyDigest(boundary), { limit })];
    for (let at = 0; at < bytes.length; at += size) digest.add(bytes.subarray(at, at + size));
    return digest.value();
  };
  for (let size = 1; size < 200; size++) {
    expect(digestOf('a-longer-one', ['b', 'c', 'a'], size)).toBe(digestOf('B', ['a', 'b', 'c'], 999));
    expect(digestOf('B', ['a', 'b', 'd'], size)).not.toBe(digestOf('B', ['a', 'b', 'c'], 999));
    const limit = Math.ceil(size / 2);
    expect(digestOf('a-longer-one', ['a', 'b', 'd'], size, limit)).toBe(
      digestOf('B', ['a', 'b', 'c'], 999, limit),
    );
  }
});

it('a boundary counts only at the start of a line', () => {
  const digestOf = (boundary: string, content: string) => {
    const digest = new BodyDigest(boundary);
    digest.add(Buffer.from(`--${boundary}\r\n\r\n${content}\r\n--${boundary}--`));
    return digest.value();
  };
  expect(digestOf('b', 'git --bare')).toBe(digestOf('z', 'git --bare'));
  expect(digestOf('X', 'run --X')).not.toBe(digestOf('Y', 'run --Y'));
});

it('a file that middleware has sent elsewhere is refused, since nothing can compare it', async () => {
  const upload = new (FileInterceptor('file', { storage: elsewhere }))() as any;
  const post = await start('express', (app) => app.use(upload.multer.single('file')));
  await post('/parsed').attach('file', file('a'), 'a.txt').expect(500);
  expect([runs, logged(/FileInterceptor.*`fingerprint`/).length]).toEqual([0, 1]);
});

it('another file gets 422 where @fastify/multipart has attached it to the body', async () => {
  const parse = async (request, content: Buffer) => {
    const form = await new Response(content as any, { headers: request.headers }).formData();
    const toBuffer = async () => Buffer.from(await (form.get('file') as Blob).arrayBuffer());
    const fields: Record<string, object> = {};
    fields.file = { filename: 'a.txt', file: { state: Math.random() }, fields, toBuffer };
    fields.note = { value: form.get('note'), fields };
    return fields;
  };
  const post = await start('fastify', (app) =>
    app
      .getHttpAdapter()
      .getInstance()
      .addContentTypeParser('multipart/form-data', { parseAs: 'buffer' }, parse),
  );
  const upload = (content: Buffer, note = 'one') =>
    post('/parsed').field('note', note).attach('file', content, 'a.txt');
  await expectOnlyTheSameReplayed(upload);
  await upload(file('a'), 'two').expect(422);
});

describe.each(platforms)('on %s', (platform) => {
  /** As @fastify/multipart does by default. Express does the same with any type that has no parser. */
  const leaveUnread = (app) =>
    platform === 'fastify' &&
    app
      .getHttpAdapter()
      .getInstance()
      .addContentTypeParser('*', async () => undefined);

  it('another raw body gets 422', async () => {
    const post = await start(platform, (app) =>
      platform === 'express'
        ? app.useBodyParser('raw', { limit: '1mb' })
        : app.useBodyParser('application/octet-stream', {}),
    );
    await expectOnlyTheSameReplayed((content) =>
      post('/parsed').type('application/octet-stream').send(content),
    );
  });

  it('another body gets 422 where the handler reads it as a stream', async () => {
    const post = await start(platform, leaveUnread);
    await expectOnlyTheSameReplayed((content) => post('/reads').type('image/png').send(content));
  });

  it('so does another form, whatever its boundary', async () => {
    const post = await start(platform, leaveUnread);
    let boundary = 'boundary';
    await expectOnlyTheSameReplayed((content) => {
      boundary += 'x';
      const form = `--${boundary}\r\nContent-Disposition: form-data; name="file"\r\n\r\n${content}\r\n--${boundary}--`;
      return post('/reads').type(`multipart/form-data; boundary="${boundary}"`).send(form);
    });
  });

  it('the fields of such a form may come in any order', async () => {
    const post = await start(platform, leaveUnread);
    await expectAnyOrderReplayed(() => post('/reads'));
  });

  it('a duplicate must repeat as much of the body as the handler read', async () => {
    const post = await start(platform, leaveUnread);
    const upload = (content: Buffer) => post('/peeks').type('image/png').send(content);
    await upload(file('a')).expect(201, '{"run":1}');
    await upload(file('a')).expect(201, '{"run":1}');
    await upload(Buffer.concat([Buffer.from('y'), file('')])).expect(422);
  });
});
