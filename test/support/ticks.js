const { SchedulerRegistry } = require('@nestjs/schedule');
const { until } = require('./wait');

/** The options of a `@Cron` job that only `tick` starts. */
const ON_DEMAND = { disabled: true, waitForCompletion: true };

/** A time on a whole second that every instance can still be told of. */
const soon = () => Math.ceil(Date.now() / 1000 + 0.7) * 1000;

/** Has the scheduler itself fire each of the application's jobs at `time`, and waits until all have ended. */
async function tick(app, time) {
  const jobs = [...app.get(SchedulerRegistry).getCronJobs().values()];
  for (const job of jobs) {
    job.setTime(new job.cronTime.constructor(`${new Date(time).getSeconds()} * * * * *`));
    job.start();
  }
  const hasEnded = (job) => job.lastDate() > time - 500 && !job.isCallbackRunning;
  await until(() => jobs.every(hasEnded), 'the tick to end');
  for (const job of jobs) await job.stop();
}

module.exports = { ON_DEMAND, soon, tick };
