// Puts a function of ours in a method's place.
import { type Call, isReceiver, passOn, receiver } from '../request/delivery.js';
import { isLockInterceptor } from '../request/lock.interceptor.js';
import { interceptorsOf, isOnlyHttpRoute, setInterceptors, transportOf } from '../nest-metadata.js';
import { type DecoratedMethod, type Method, needsRequest, restoreRules, type Rule } from './rules.js';

const replaced = new WeakSet<Method>();
const originals = new WeakMap<Method, Method>();

/** Gives `replacement` the name, length and metadata of `original`. */
export function standIn(original: Method, replacement: Method): Method {
  replaced.add(original);
  originals.set(replacement, original);
  // Tracing decorators ask whether a method is an `AsyncFunction`.
  Object.setPrototypeOf(replacement, Object.getPrototypeOf(original) as object);
  for (const key of Reflect.getMetadataKeys(original)) {
    Reflect.defineMetadata(key, Reflect.getMetadata(key, original), replacement);
  }
  return Object.defineProperties(replacement, {
    name: { value: original.name },
    length: { value: original.length },
  });
}

/** Whether one of our functions is directly above it. */
export function hasStandIn(method: Method): boolean {
  return replaced.has(method);
}

/** Whether only our own functions are between `top` and `method`. */
function leadsTo(top: Method | undefined, method: Method): boolean {
  return top !== undefined && (top === method || leadsTo(originals.get(top), method));
}

/** If someone else's decorator is above `method`, has `enclose` run it. */
export function encloseDecorators(
  { prototype, name }: DecoratedMethod,
  method: Method,
  enclose: Rule['enclose'],
): void {
  // A decorator that binds the method has made it a getter, which has to stay.
  const top = Object.getOwnPropertyDescriptor(prototype, name)?.value as Method | undefined;
  if (!enclose || !top || leadsTo(top, method)) return;
  // Only a request is worth a ticket, which that decorator would see among its arguments.
  const callTop = (call: Call): unknown =>
    passOn(top, transportOf(top) ? call : { ...call, incoming: undefined });
  const enclosing = receiver((call) => enclose(() => callTop(call), call.args));
  // With what that decorator offers on its function, such as a way to clear a cache.
  install(prototype, name, Object.assign(enclosing, top));
  restoreRules(prototype, name, enclosing);
  originals.set(enclosing, method);
}

export function install(prototype: object, name: string | symbol, top: Method): void {
  const value = standIn(Reflect.get(prototype, name) as Method, top);
  Object.defineProperty(prototype, name, { value, writable: true, configurable: true });
}

/** On a resolver, or a route that is one too, lets nobody else's code come between our interceptor and a receiver. */
export function meetInterceptor(prototype: object, name: string): void {
  const handler = Reflect.get(prototype, name) as Method;
  const interceptors = interceptorsOf(handler);
  const ours = interceptors.filter(isLockInterceptor);
  if (ours.length === 0 || !transportOf(handler)) return;
  // The last one is the innermost. On a resolver, moving ours also changes the errors that the others see.
  if (needsRequest(handler) || isOnlyHttpRoute(handler))
    setInterceptors(handler, [...interceptors.filter((each) => !ours.includes(each)), ...ours]);
  if (isReceiver(handler)) return;
  const top = receiver(({ instance, args, incoming = {} }) => passOn(handler, { instance, args, incoming }));
  install(prototype, name, top);
}
