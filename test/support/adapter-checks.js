// Each check takes one of the library's adapters and the `require` of a project, and throws if they do not fit.
const assert = require('node:assert');

const same = (actual, expected) => assert.equal(JSON.stringify(actual), JSON.stringify(expected));

function checkNestMetadata(adapter, load) {
  const { Body, createParamDecorator, Headers, HttpCode, Ip, Param, Post, Query, Req, RequestMethod, Sse } =
    load('@nestjs/common');
  const { Next, Res } = load('@nestjs/common');
  const { MessagePattern, Payload } = load('@nestjs/microservices');
  const { Cron, Interval } = load('@nestjs/schedule');
  const { ApiHeader, ApiResponse } = load('@nestjs/swagger');
  const { SubscribeMessage } = load('@nestjs/websockets');

  function decorated(onMethod, onParameters = []) {
    const { prototype } = class {
      method() {}
    };
    onParameters.forEach((decorator, index) => decorator(prototype, 'method', index));
    Reflect.decorate(onMethod, prototype, 'method', Object.getOwnPropertyDescriptor(prototype, 'method'));
    const parameters = adapter.routeArguments({ prototype, name: 'method', handler: prototype.method });
    return {
      handler: prototype.method,
      answersItself: adapter.answersItself(prototype, 'method'),
      parameters: parameters.map(({ source, index, data }) => [source, index, data]),
    };
  }

  const custom = createParamDecorator(() => 1);
  const route = decorated(
    [Post(), HttpCode(202)],
    [Body(), Query('page'), Param('id'), Headers('host'), custom(), Ip(), Req()],
  );
  same(route.parameters, [
    ['body', 0, undefined],
    ['query', 1, 'page'],
    ['param', 2, 'id'],
    ['header', 3, 'host'],
    ['custom', 4, undefined],
    ['ip', 5, undefined],
    ['request', 6, undefined],
  ]);
  same([adapter.requestMethod(route.handler), adapter.httpCode(route.handler)], [RequestMethod.POST, 202]);
  same(
    [adapter.isEventStream(decorated([Sse()]).handler), adapter.isEventStream(route.handler)],
    [true, false],
  );
  same(decorated([MessagePattern('pay')]).parameters, [['body', 0, undefined]]);
  same(decorated([MessagePattern('pay')], [Payload('id')]).parameters, [['body', 0, 'id']]);
  same(decorated([SubscribeMessage('pay')]).parameters, [['body', 1, undefined]]);

  const cron = decorated([Cron('0 9 * * *', { name: 'report' })]).handler;
  same(
    [adapter.cronOptions(cron).name, adapter.intervalPeriod(decorated([Interval(500)]).handler)],
    ['report', 500],
  );
  const { UseGuards } = load('@nestjs/common');
  const guarded = decorated([UseGuards({ canActivate: () => true })]).handler;
  same([adapter.hasGuards(guarded), adapter.hasGuards(cron)], [true, false]);
  const { UseInterceptors } = load('@nestjs/common');
  const intercepted = decorated([UseInterceptors({ intercept() {}, mark: 1 })]).handler;
  same(adapter.interceptorsOf(intercepted), [{ mark: 1 }]);
  const documented = decorated([ApiResponse({ status: 418, description: 'Tea' })]);
  same(adapter.apiResponses(documented.handler)[418].description, 'Tea');
  const { handler } = decorated([ApiHeader({ name: 'Idempotency-Key' })]);
  const headers = () => adapter.apiParameters(handler).map((each) => [each.in, each.name]);
  same(headers(), [['header', 'Idempotency-Key']]);
  adapter.setApiParameters(handler, []);
  same(headers(), []);

  const responders = [Res(), Next(), Res({ passthrough: true }), Req()];
  same(
    responders.map((parameter) => decorated([Post()], [parameter]).answersItself),
    [true, true, false, false],
  );
  same([adapter.transportOf(route.handler), adapter.transportOf(handler)], ['http', undefined]);
}

function checkResolversAndQueues(adapter, load) {
  const { Processor } = load('@nestjs/bullmq');
  const { Query, ResolveField } = load('@nestjs/graphql');
  class Decorated {
    query() {}
    field() {}
    plain() {}
  }
  const { prototype } = Decorated;
  for (const [name, decorator] of Object.entries({ query: Query(), field: ResolveField() }))
    decorator(prototype, name, Object.getOwnPropertyDescriptor(prototype, name));
  same([prototype.query, prototype.field, prototype.plain].map(adapter.transportOf), [
    'graphql',
    'graphql',
    undefined,
  ]);
  Processor('orders')(Decorated);
  same([Decorated, class {}].map(adapter.isQueueProcessor), [true, false]);
}

async function checkIoredis(adapter, load, port) {
  const nodes = [{ host: '127.0.0.1', port }];
  same(adapter.startupNodes(new (load('ioredis').Cluster)(nodes, { lazyConnect: true })), nodes);

  const client = adapter.plainClient({
    ...nodes[0],
    protocol: 3,
    replyMapping: 'resp3',
    keyPrefix: 'ignored:',
  });
  await client.connect();
  try {
    const replies = [];
    adapter.inOneWrite(client, () => {
      replies.push(
        adapter.send(client, 'hset', ['adapter', 'n', 1]),
        adapter.send(client, 'hgetall', ['adapter']),
      );
      assert(client.stream.writableLength > 0, 'commands are held back until the last');
    });
    await replies[0];
    same((await replies[1]).n, '1');
    same(await adapter.send(client, 'eval', ['return { KEYS[1], 2 }', 1, 'adapter']), ['adapter', 2]);
    const refusal = await adapter.send(client, 'auth', ['nobody', 'hunter2']).catch((error) => error);
    assert(adapter.isReplyError(refusal), 'a refusal is told from a broken connection');
    assert(!JSON.stringify(adapter.withoutSecrets(refusal)).includes('hunter2'), 'the password is left out');
  } finally {
    adapter.destroy(client);
  }
  assert(client.stream.destroyed, 'the socket is closed at once');
}

module.exports = { checkIoredis, checkNestMetadata, checkResolversAndQueues };
