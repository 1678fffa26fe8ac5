import { once } from 'node:events';
import { IoAdapter } from '@nestjs/platform-socket.io';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { Locked, MemoryLockStore, RateLimited } from 'nestjs-locked';
import { io } from 'socket.io-client';
import { afterTest, eventually, startApp } from '../../nest/harness';

const setup = (app) => app.useWebSocketAdapter(new IoAdapter(app));

function connect(url: string) {
  const socket = io(url, { transports: ['websocket'], reconnection: false, forceNew: true });
  afterTest(() => socket.close());
  return socket;
}

it('@RateLimited on handleConnection disconnects the client that is one too many', async () => {
  let welcomed = 0;
  @WebSocketGateway()
  class Chat {
    @RateLimited('connections', { limit: 1, per: '1h' })
    async handleConnection() {
      welcomed++;
    }
    @SubscribeMessage('ping')
    ping() {
      return 'pong';
    }
  }
  const { url } = await startApp({
    providers: [Chat],
    setup,
  });
  const first = connect(url);
  await eventually(() => expect(welcomed).toBe(1));
  await once(connect(url) as any, 'disconnect');
  expect([await first.emitWithAck('ping'), welcomed]).toEqual(['pong', 1]);
});

it("@Locked on handleDisconnect outwaits the module's wait, since nobody can retry it", async () => {
  let left = 0;
  @WebSocketGateway()
  class Chat {
    @Locked('presence')
    async handleDisconnect() {
      left++;
    }
  }
  const { url, locks, reaches } = await startApp({
    lock: { store: new MemoryLockStore(), wait: 0 },
    providers: [Chat],
    setup,
  });
  const held = await locks.acquire('presence');
  const socket = connect(url);
  await once(socket as any, 'connect');
  socket.close();
  await reaches('presence', 1, 1);
  await held.release();
  await eventually(() => expect(left).toBe(1));
});
