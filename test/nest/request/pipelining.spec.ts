import { connect } from 'node:net';
import { PassThrough } from 'node:stream';
import { Controller, Get, StreamableFile } from '@nestjs/common';
import { Locked } from 'nestjs-locked';
import { gate, startApp } from '../harness';

it('a download that waits behind another response frees its lock when the client leaves', async () => {
  const [never, returned] = [gate(), gate()];
  @Controller()
  class Files {
    @Get('slow')
    slow() {
      return never;
    }
    @Get('file')
    @Locked('file')
    async file() {
      returned.open();
      return new StreamableFile(new PassThrough());
    }
  }
  const { url, reaches } = await startApp({ controllers: [Files] });
  const socket = connect(Number(new URL(url).port), '127.0.0.1');
  socket.write('GET /slow HTTP/1.1\r\nHost: a\r\n\r\nGET /file HTTP/1.1\r\nHost: a\r\n\r\n');
  await returned;
  await reaches('file', 1);
  socket.destroy();
  await reaches('file', 0);
});
