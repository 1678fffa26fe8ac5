// A primary behind one address is believed for as long as its replica's acknowledgements vouch for it.
import { hold, outcome, scenario, until, World } from '../faults/harness';
import { startProxy } from '../support/network/proxy';

const INFO = '*1\r\n$4\r\ninfo\r\n';

/** A holder that can make no new connection, so that only the replica's lag speaks for the primary. */
async function holderOnPrimary(world: World) {
  const { primary, replica } = await world.start({ partitionable: true });
  const address = world.own(await startProxy(primary));
  const locks = await world.service({ lockOptions: { redis: address.url } }, { ttl: '10m' });
  const { lock } = await hold(locks, world.key);
  let connection;
  await address.when('requests', INFO, (link) => (connection = link));
  const known = new Set(address.links);
  address.tap(({ link }) => !known.has(link));
  const lagReaches = (seconds: number) =>
    until(async () => +/lag=(\d+)/.exec((await primary.info()).slave0)[1] >= seconds, 'the lag to grow');
  return { lock, replica, address, connection, replication: primary.peerProxy, lagReaches };
}

scenario(
  'a renewal counts if the replica acknowledged after it was sent, however late the heartbeat runs',
  ['replicated'],
  async (world) => {
    const { lock, address, connection, replication, lagReaches } = await holderOnPrimary(world);
    const runWaitingCommands = () => {
      Object.assign(connection.requests, { held: false }).flush();
      connection.hold('requests');
    };
    // One heartbeat waits for over 2 s, so that it is too old to vouch for the renewal.
    await address.when('requests', INFO, () => connection.hold('requests'));
    for (let count = 0; count < 3; count++) await replication.when('requests', 'ACK');
    replication.hold('requests');
    const extended = outcome(lock.extend().then(() => 'extended'));
    await address.when('requests', world.key);
    runWaitingCommands();

    // The next is sent at once. It finds a lag that has grown only while it waited.
    await lagReaches(3);
    runWaitingCommands();

    expect(await extended).toBe('extended');
  },
);

scenario(
  'a renewal does not count on a former primary that stalls in the middle of a heartbeat',
  ['replicated'],
  async (world) => {
    const { lock, replica, address, connection, replication, lagReaches } = await holderOnPrimary(world);
    replication.hold();
    await replica.client.replicaof('NO', 'ONE');
    await lagReaches(4);

    // The server gives the lag now, and runs the rest of the heartbeat much later.
    await new Promise<void>((resolve) => {
      const untap = address.tap(({ data, link }) => {
        if (link !== connection || !data.toString().startsWith(INFO)) return false;
        untap();
        connection.requests.push(Buffer.from(INFO));
        connection.hold('requests');
        connection.requests.push(data.subarray(INFO.length));
        resolve();
        return true;
      });
    });
    const extended = outcome(lock.extend().then(() => 'extended'));
    await lagReaches(8);
    Object.assign(connection.requests, { held: false }).flush();

    expect(await extended).toBe('LOCK_UNAVAILABLE');
  },
);
