// CommonJS in both builds: these load on first use, and bundlers accept a missing package inside `try`.
import type { CronTime } from 'cron';

type Wrapper = new (error: object) => Error;

export function rpcException(): Wrapper | undefined {
  try {
    return require('@nestjs/microservices').RpcException;
  } catch {
    return undefined;
  }
}

export function wsException(): Wrapper | undefined {
  try {
    return require('@nestjs/websockets').WsException;
  } catch {
    return undefined;
  }
}

export function cronTime(): typeof CronTime {
  return require('cron').CronTime;
}
