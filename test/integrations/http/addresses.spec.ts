import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Controller, Get } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Locked, RateLimited } from 'nestjs-locked';
import request from 'supertest';
import { afterTest, logged, logger, moduleOf, platforms } from '../../nest/harness';

@Controller()
class Logins {
  @Get('limited')
  @RateLimited('login:{ip}', { limit: 1, per: '1h' })
  async limited() {}

  @Get('locked')
  @Locked('login:{ip}')
  async locked() {}
}

describe.each(platforms)('{ip} behind a proxy on a Unix socket, on %s', (platform) => {
  async function start({ trustProxy }: { trustProxy: boolean }) {
    const folder = mkdtempSync(join(tmpdir(), 'nestjs-locked-'));
    afterTest(() => rmSync(folder, { recursive: true }));
    const adapter = platform === 'fastify' ? new FastifyAdapter({ trustProxy }) : new ExpressAdapter();
    if (adapter instanceof ExpressAdapter) adapter.set('trust proxy', trustProxy);
    const app = await NestFactory.create(moduleOf({ controllers: [Logins] }), adapter, { logger });
    afterTest(() => app.close());
    const socket = join(folder, 'http');
    await app.listen({ path: socket } as any);
    const http = request(`http+unix://${encodeURIComponent(socket)}`);
    return async (path: string, client: string) =>
      (await http.get(path).set('X-Forwarded-For', client)).status;
  }

  it.each(['/limited', '/locked'])('%s gives 500, and the log says to trust the proxy', async (path) => {
    const statusOf = await start({ trustProxy: false });
    expect(await statusOf(path, '192.0.2.1')).toBe(500);
    expect(logged(/trust proxy/)).toHaveLength(1);
  });

  it.each([
    ['IPv4 clients', '192.0.2.1', '192.0.2.2'],
    ['IPv4 clients that arrive through NAT64', '64:ff9b::c000:201', '64:ff9b::c000:202'],
    ['such clients in dotted form', '64:ff9b::192.0.2.1', '64:ff9b::192.0.2.2'],
    ['such clients in full form', '0064:FF9B:0:0:0:0:C000:0201', '0064:FF9B:0:0:0:0:C000:0202'],
  ])('once it is trusted, %s have one limit each', async (_, one, other) => {
    const statusOf = await start({ trustProxy: true });
    const statuses = [];
    for (const client of [one, other, one, '192.0.2.2']) statuses.push(await statusOf('/limited', client));
    expect(statuses).toEqual([200, 200, 429, 429]);
  });
});
