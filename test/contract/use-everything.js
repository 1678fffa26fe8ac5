const { once } = require('node:events');

/** Ends claims of every kind in every way. The spans are long, so that whatever is forgotten stays to be seen. */
async function useEverything(locks, key, quorum) {
  const long = { ttl: '1h', wait: '1h', maxHold: '1h' };
  const nothing = () => {};
  const stop = new AbortController();

  await locks.withLock(
    [key, `${key}2`],
    () => locks.withLock(key, nothing, { ...long, reentrant: true }),
    long,
  );
  await Promise.all(['read', 'write', 'read'].map((mode) => locks.withLock(key, nothing, { ...long, mode })));

  const held = await locks.acquire(key, long);
  const cancelled = locks.acquire(key, { ...long, signal: stop.signal }).catch(nothing);
  await locks.tryAcquire(key, { ...long, wait: 10 });
  stop.abort();
  await Promise.all([cancelled, once(held.signal, 'abort'), locks.forceRelease(key)]);
  await held.release();

  const handed = await locks.acquire(key, { ...long, renew: false });
  await Promise.all([once(handed.signal, 'abort'), locks.release(key, handed.id)]);
  const abandoned = await locks.acquire(`${key}3`, { ttl: 1000, renew: false });
  if (!abandoned.signal.aborted) await once(abandoned.signal, 'abort');

  let leadership;
  await new Promise((resolve) => (leadership = locks.lead(key, resolve, { ttl: '1h' })));
  await leadership.stop();

  if (quorum) return;
  await locks.rateLimit(key, { limit: 1, per: 50 });
  await locks.runOnce(key, nothing, { per: 50 });
}

module.exports = { useEverything };
