import { Controller, Get, HttpCode, Param, Post } from '@nestjs/common';
import { ApiConflictResponse, ApiOkResponse, DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { Locked, RateLimited } from 'nestjs-locked';
import { startApp } from '../nest/harness';

@Controller()
class Routes {
  @Get('plain')
  plain() {}

  @Get('locked/:id')
  @Locked('order:{param.id}')
  async locked(@Param('id') id: string) {
    return id;
  }

  @Locked('key')
  @Post('created')
  async created() {}

  @Post('accepted')
  @HttpCode(202)
  @RateLimited('key', { limit: 1, per: '1s' })
  async accepted() {}

  @Get('both')
  @RateLimited('key', { limit: 1, per: '1s' })
  @Locked('key')
  async both() {}

  @Get('skips')
  @Locked('key', { onBusy: 'skip' })
  async skips() {}

  @Post('above')
  @ApiOkResponse({ description: 'Paid' })
  @ApiConflictResponse({ description: 'Paid already' })
  @Locked('key')
  async above() {}

  @Post('below')
  @Locked('key')
  @ApiOkResponse({ description: 'Paid' })
  @ApiConflictResponse({ description: 'Paid already' })
  async below() {}
}

async function documentOf() {
  let document: any;
  // As in a main.ts: the document is made before the application starts.
  const setup = (app) => (document = SwaggerModule.createDocument(app, new DocumentBuilder().build()));
  await startApp({ controllers: [Routes], setup });
  return (path: string) => document.paths[path].get ?? document.paths[path].post;
}

describe('with @nestjs/swagger', () => {
  it.each([
    ['/plain', [200]],
    ['/locked/{id}', [200, 409, 503]],
    ['/created', [201, 409, 503]],
    ['/accepted', [202, 429, 503]],
    ['/both', [200, 409, 429, 503]],
    ['/skips', [200, 503]],
    ['/above', [200, 409, 503]],
    ['/below', [200, 409, 503]],
  ])('%s documents %j', async (path, statuses) => {
    expect(Object.keys((await documentOf())(path).responses).map(Number)).toEqual(statuses);
  });

  it("a route keeps its name, parameters and the user's own words, and gains Retry-After", async () => {
    const route = await documentOf();
    expect(route('/locked/{id}')).toMatchObject({
      operationId: 'Routes_locked',
      parameters: [{ name: 'id', schema: { type: 'string' } }],
      responses: { 409: { headers: { 'Retry-After': { schema: { type: 'integer' } } } } },
    });
    for (const path of ['/above', '/below']) {
      expect(route(path).responses).toMatchObject({
        200: { description: 'Paid' },
        409: { description: expect.stringContaining('Paid already') },
      });
    }
  });
});
