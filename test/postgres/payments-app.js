// Runs the code of docs/payments.md, as an application in an instance's process.
require('reflect-metadata');
const { compileFunction } = require('node:vm');
const { NestFactory, RouterModule } = require('@nestjs/core');
const { LockModule } = require('nestjs-locked');
const { DataSource } = require('typeorm');
const { initializeTransactionalContext } = require('typeorm-transactional');

/** `files` has each compiled block under its name. Gives the address, and the page's services. */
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
  const { CheckoutService } = load('./checkout.service');
  initializeTransactionalContext();
  // Both versions have the same path, so this one is put under /transactional.
  const transactional = {
    module: class Transactional {},
    controllers: [load('./checkout.controller').CheckoutController],
    providers: [CheckoutService, { provide: DataSource, useFactory: load('./order.entity').openDatabase }],
  };
  const routes = RouterModule.register([{ path: 'transactional', module: transactional.module }]);
  const controllers = [
    load('./payments.controller').PaymentsController,
    load('./webhooks.controller').WebhooksController,
  ];
  const root = {
    module: class App {},
    imports: [LockModule.forRoot(lock), transactional, routes],
    controllers,
    providers: [TokensService],
  };
  const app = await NestFactory.create(root, { logger: false });
  app.use((request, _, next) => {
    if (request.headers.authorization) request.user = { id: request.headers.authorization };
    next();
  });
  await app.listen(0, '127.0.0.1');
  return { url: await app.getUrl(), tokens: app.get(TokensService), checkout: app.get(CheckoutService) };
}

module.exports = { startPayments };
