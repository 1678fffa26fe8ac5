import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { afterTest, startContext, useRedis } from '../harness';

export const redis = useRedis();
export const everySecond = '* * * * * *';

export async function startFleet(provider: any, size = 3) {
  const spec = () => ({ lock: redis.options, imports: [ScheduleModule.forRoot()], providers: [provider] });
  return Promise.all(Array.from({ length: size }, () => startContext(spec())));
}

/** Does what the job's own timer does at that time. */
export function fire(job: ReturnType<SchedulerRegistry['getCronJob']>, time: number) {
  job.lastExecution = new Date(time);
  const clock = jest.spyOn(Date, 'now').mockReturnValue(time);
  const fired = job.fireOnTick();
  clock.mockRestore();
  return fired;
}

/** The label and reason of each `skipped` event during the test. */
export function skips() {
  const all = [];
  const note = ({ label, reason }: any) => all.push([label, reason]);
  subscribe('nestjs-locked:skipped', note);
  afterTest(() => unsubscribe('nestjs-locked:skipped', note));
  return all;
}

/** A job that only `fire` fires, and that `fire` waits for. */
export const Yearly = (name?: string) => Cron('0 0 1 1 *', { name, disabled: true, waitForCompletion: true });
export const cronJobs = ({ app }) => [...app.get(SchedulerRegistry).getCronJobs().values()];

export async function fireEverywhere(fleet: any[]) {
  for (const job of fleet.flatMap(cronJobs)) await fire(job, Date.now());
}
