import pg from 'pg';
import { createSocket, type Dialer, type TunnelSocket } from 'tunnelpool';

class Client extends pg.Client {
  idle = false;
  // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- `createSocket` made it.
  socket = (this.connection.stream as TunnelSocket).once('draining', () => {
    // pg's pool drops an idle client that reports an error.
    if (this.idle) this.emit('error', new Error('its tunnel is draining'));
  });
}

/**
 * A pg pool that closes each connection once it is idle and its tunnel is draining. So `update` and `reconnect` fail no
 * query that ends within `drainMs`. `onError` hears of each idle connection that is lost or closed in this way.
 */
export function createDrainingPool(
  dialer: Dialer,
  config: pg.PoolConfig,
  onError: (error: Error) => void = console.error,
): pg.Pool {
  const db = new pg.Pool({ ...config, stream: () => createSocket(dialer), Client });
  db.on('error', onError);
  db.on('acquire', (client) => {
    if (client instanceof Client) client.idle = false;
  });
  db.on('release', (_error, client) => {
    if (!(client instanceof Client)) return;
    client.idle = true;
    if (client.socket.draining) void client.end();
  });
  return db;
}
