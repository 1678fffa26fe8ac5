// An event's listener has no caller that could try again, so an event that is refused is lost.
import { LockError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import type { HostedMethod } from '../decorators/policy.js';
import { handlesEvents, isEventsHandler, isGateway } from '../nest-metadata.js';
import { isQueueWorker } from './queue-worker.js';

const LISTENER_WAIT = 10 * 60_000;
const GATEWAY_HOOKS: unknown[] = ['afterInit', 'handleConnection', 'handleDisconnect'];

/** A client of Socket.IO, or of ws. */
interface Client {
  disconnect?(): void;
  close?(): void;
}

export function isListener(method: HostedMethod): boolean {
  const { handler, host, name } = method;
  return handlesEvents(handler) || (name === 'handle' && isEventsHandler(host)) || isGatewayHook(method);
}

/** The `wait` of a decorator that sets none. */
export function defaultWait(method: HostedMethod, usual: number): number {
  // A job that waited would keep a worker's slot from the other jobs.
  if (isQueueWorker(method)) return 0;
  // A client that is turned away can connect again.
  return isListener(method) && method.name !== 'handleConnection' ? Math.max(usual, LISTENER_WAIT) : usual;
}

/** Logs a `refusal`, which kept the listener from starting, and passes `error` on where something will catch it. */
export function dropEvent(
  manager: LockManager,
  method: HostedMethod,
  client: unknown,
  error: unknown,
  refusal: unknown,
): void {
  if (refusal !== undefined) {
    const key = refusal instanceof LockError ? ` for "${refusal.key}"` : '';
    manager.log.write('error', 'dropped', `${method.label} dropped an event${key}: ${describe(refusal)}`);
  }
  // Nest does not catch what a gateway's hook throws, so any client could end the process.
  if (!isGatewayHook(method) || (refusal === undefined && !(error instanceof LockError))) throw error;
  if (method.name !== 'handleConnection') return;
  const socket = client as Client;
  (socket.disconnect ?? socket.close)?.call(socket);
}

function isGatewayHook({ host, name }: HostedMethod): boolean {
  return GATEWAY_HOOKS.includes(name) && isGateway(host);
}
