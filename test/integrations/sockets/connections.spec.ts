import { once } from 'node:events';
import { IoAdapter } from '@nestjs/platform-socket.io';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { RateLimited } from 'nestjs-locked';
import { io } from 'socket.io-client';
import { afterTest, eventually, startApp } from '../../nest/harness';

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
    setup: (app) => app.useWebSocketAdapter(new IoAdapter(app)),
  });
  function connect() {
    const socket = io(url, { transports: ['websocket'], reconnection: false, forceNew: true });
    afterTest(() => socket.close());
    return socket;
  }
  const first = connect();
  await eventually(() => expect(welcomed).toBe(1));
  await once(connect() as any, 'disconnect');
  expect([await first.emitWithAck('ping'), welcomed]).toEqual(['pong', 1]);
});
