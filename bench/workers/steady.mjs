// One instance under steady load, with its defaults, which notes what an outage costs its callers.
import { setTimeout as sleep } from 'node:timers/promises';
import { Logger } from '@nestjs/common';
import { toModuleOptions } from '../../test/support/servers/index.js';
import { ourLibrary } from '../contenders.mjs';
import { serve } from './serve.mjs';

const CALLERS = 16;
const [HOLD, REST] = [5, 20];
const FIELDS = { LOCK_UNAVAILABLE: 'unavailable', LOCK_BUSY: 'busy', LOCK_LOST: 'lost' };

const times = (make) => Promise.all(Array.from({ length: CALLERS }, (_, i) => make(i)));
let finish;

Logger.overrideLogger(false);

serve({
  open() {},

  async begin(lockOptions) {
    const { options, disconnect } = toModuleOptions(lockOptions);
    const locks = new (ourLibrary().LockService)(options);
    await locks.start();
    const held = await times((i) => locks.acquire(`report:${process.pid}:${i}`));
    const result = { done: 0, unavailable: 0, busy: 0, lost: 0, pause: 0 };
    let running = true;

    const callers = times(async (i) => {
      let lastTurn = performance.now();
      const noteGap = () => (result.pause = Math.max(result.pause, performance.now() - lastTurn));
      while (running) {
        try {
          await locks.withLock(`order:${i}`, async () => {
            noteGap();
            lastTurn = performance.now();
            await sleep(HOLD);
          });
          result.done++;
        } catch (error) {
          if (!FIELDS[error.code]) throw error;
          result[FIELDS[error.code]]++;
        }
        await sleep(REST);
      }
      noteGap();
    });

    finish = async () => {
      running = false;
      await callers;
      for (const lock of held) if (!(await lock.release())) result.lost++;
      await locks.close();
      disconnect();
      return result;
    };
  },

  end: () => finish(),
});
