import { once } from 'node:events';
import { PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { Controller, Get, Res, StreamableFile } from '@nestjs/common';
import { Locked, LockService } from 'nestjs-locked';
import { eventually, platforms, startApp, useRedis } from '../../nest/harness';

const redis = useRedis();

describe.each(platforms)('on %s', (platform) => {
  describe.each([
    ['pipes to @Res()', '/piped'],
    ['returns a StreamableFile', '/file'],
    ...(platform === 'fastify'
      ? [
          ["returns Node's stream", '/stream'],
          ["returns the web's stream", '/web'],
        ]
      : []),
  ])('a route with three places that %s', (_, path) => {
    async function start() {
      const exports: PassThrough[] = [];
      const signals: AbortSignal[] = [];
      function startExport() {
        signals.push(started.app.get(LockService).current().signal);
        const stream = new PassThrough();
        stream.write('first,');
        exports.push(stream);
        return stream;
      }
      @Controller()
      class Exports {
        @Get('piped')
        @Locked('export', { limit: 3, wait: '30s' })
        async piped(@Res() response) {
          startExport().pipe(response.raw ?? response);
        }
        @Get('file')
        @Locked('export', { limit: 3, wait: '30s' })
        async file() {
          return new StreamableFile(startExport());
        }
        @Get('stream')
        @Locked('export', { limit: 3, wait: '30s' })
        async stream() {
          return startExport();
        }
        @Get('web')
        @Locked('export', { limit: 3, wait: '30s' })
        async web() {
          return Readable.toWeb(startExport());
        }
      }
      const started = await startApp({ platform, lock: redis.options, controllers: [Exports] });
      const download = async () => (await once(started.connect('GET', path).client, 'response'))[0];
      return { ...started, exports, signals, download };
    }

    it('sends three of twelve downloads at a time', async () => {
      const { exports, signals, download, reaches } = await start();
      const bodies = Promise.all(Array.from({ length: 12 }, () => download().then(text)));
      for (let ended = 0; ended < 12; ended += 3) {
        await eventually(() => expect(exports.length).toBeGreaterThanOrEqual(ended + 3));
        await reaches('export', 3, 9 - ended);
        expect(exports).toHaveLength(ended + 3);
        for (const stream of exports.slice(ended)) stream.end('last');
      }
      expect(await bodies).toEqual(Array(12).fill('first,last'));
      await reaches('export', 0);
      expect(signals.filter(({ aborted }) => aborted)).toEqual([]);
    });

    it('fires the signal of a client that leaves, and frees its place', async () => {
      const { download, signals, reaches, isFree } = await start();
      const response = await download();
      await once(response, 'data');
      expect(await isFree('export')).toBe(false);
      response.destroy();
      await reaches('export', 0);
      expect(signals[0].aborted).toBe(true);
    });
  });

  it('a StreamableFile of a buffer keeps no lock for a client that is slow to read', async () => {
    @Controller()
    class Exports {
      @Get()
      @Locked('export')
      async file() {
        return new StreamableFile(Buffer.alloc(32_000_000));
      }
    }
    const { connect, isFree } = await startApp({ platform, lock: redis.options, controllers: [Exports] });
    const [response] = await once(connect('GET', '/').client, 'response');
    response.on('error', () => {});
    expect(await isFree('export')).toBe(true);
  });

  it('a StreamableFile whose stream fails frees its lock', async () => {
    const stream = new PassThrough();
    @Controller()
    class Exports {
      @Get()
      @Locked('export')
      async file() {
        return new StreamableFile(stream);
      }
    }
    const { connect, reaches, isFree } = await startApp({
      platform,
      lock: redis.options,
      controllers: [Exports],
    });
    stream.write('first,');
    const [response] = await once(connect('GET', '/').client, 'response');
    response.on('error', () => {});
    expect(await isFree('export')).toBe(false);
    stream.destroy(new Error('The disk failed'));
    await reaches('export', 0);
  });
});
