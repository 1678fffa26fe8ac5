// Runs the code of docs/payments.md, as an application in an instance's process.
require('reflect-metadata');
const { compileFunction } = require('node:vm');
const { NestFactory } = require('@nestjs/core');
const { LockModule } = require('nestjs-locked');

/** `files` has each compiled block under its name. Gives the address, and the page's `TokensService`. */
async function startPayments(files, lock) {
  const loaded = {};
  const providerSignature = { canActivate: () => true };
  function load(name) {
    if (!name.startsWith('./')) return require(name);
    if (!loaded[name]) {
      const run = compileFunction(files[`${name.slice(2)}.ts`], ['exports', 'require', 'providerSignature']);
      run((loaded[name] = {}), load, providerSignature);
    }
    return loaded[name];
  }
  const { TokensService } = load('./tokens.service');
  const controllers = [
    load('./payments.controller').PaymentsController,
    load('./webhooks.controller').WebhooksController,
  ];
  const root = {
    module: class App {},
    imports: [LockModule.forRoot(lock)],
    controllers,
    providers: [TokensService],
  };
  const app = await NestFactory.create(root, { logger: false });
  app.use((request, _, next) => {
    if (request.headers.authorization) request.user = { id: request.headers.authorization };
    next();
  });
  await app.listen(0, '127.0.0.1');
  return { url: await app.getUrl(), tokens: app.get(TokensService) };
}

module.exports = { startPayments };
