// The process behind `startInstance`.
const { runInThisContext } = require('node:vm');
const { now, sleep } = require('./wait');

const clock = { offset: Number(process.argv[2]) };
const RealDate = Date;
const skewedNow = () => RealDate.now() + clock.offset;
globalThis.Date = new Proxy(RealDate, {
  construct: (target, args, type) => Reflect.construct(target, args.length > 0 ? args : [skewedNow()], type),
  get: (target, name) => (name === 'now' ? skewedNow : target[name]),
});

const send = (message) => process.connected && process.send(message);

const context = {
  clock,
  now,
  sleep,
  load: require,
  emit: (name, data) => void send({ event: { name, at: now(), ...data } }),
  async open(lockOptions) {
    const { LockService } = require('nestjs-locked');
    context.locks = new LockService(require('./servers').toModuleOptions(lockOptions).options);
    await context.locks.start();
  },
};

process.on('message', async ({ id, source, args }) => {
  try {
    send({ id, value: await runInThisContext(`(${source})`)(context, ...args) });
  } catch (error) {
    send({ id, error: { name: error.name, message: error.message, code: error.code, stack: error.stack } });
  }
});
