// Bare ssh2, and tunnel-ssh on top of it, each set up as well as its public options allow.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import ssh2 from 'ssh2';
import type { ClientChannel, ConnectConfig } from 'ssh2';
import { createTunnel } from 'tunnel-ssh';
import { connectTo, freePort, ignore, LOOPBACK } from '../rig/sockets.js';
import { FORWARD_HOST } from './forwarder.js';
import { hostOf, PEER_READY_TIMEOUT_S, peerKeepalive } from './client.js';
import type { Open, Route } from './client.js';

function configOf(route: Route): ConnectConfig {
  return {
    host: hostOf(route),
    port: route.port,
    username: route.username,
    privateKey: readFileSync(route.keyFile),
    passphrase: route.passphrase,
    hostVerifier: (key: Buffer) => key.toString('base64') === route.hostKey.split(' ')[1],
    readyTimeout: PEER_READY_TIMEOUT_S * 1000,
    keepaliveInterval: peerKeepalive(route).seconds * 1000,
    keepaliveCountMax: peerKeepalive(route).count,
  };
}

const closeOf = (client: ssh2.Client): Promise<void> =>
  new Promise((resolve) => client.on('close', () => resolve()));

/** ssh2's own `destroy` also ends the stream, which halves its rate of dials. */
function closeChannel(this: ClientChannel): ClientChannel {
  this.resume().close();
  return this;
}

export const openSsh2: Open = async (route) => {
  const client = new ssh2.Client().on('error', ignore);
  const closed = closeOf(client);
  client.connect(configOf(route)).setNoDelay(!route.nagle);
  await once(client, 'ready');
  return {
    dial: () =>
      new Promise((resolve, reject) =>
        client.forwardOut(LOOPBACK, 0, LOOPBACK, route.targetPort, (error, channel) =>
          error ? reject(error) : resolve(Object.assign(channel, { destroy: closeChannel })),
        ),
      ),
    close: () => {
      client.end();
      return closed;
    },
    pids: [],
  };
};

export function tunnelSsh({ reconnectOnError }: { reconnectOnError: boolean }): Open {
  return async (route) => {
    const port = await freePort(FORWARD_HOST);
    const [server, client] = await createTunnel(
      { autoClose: false, reconnectOnError },
      { host: FORWARD_HOST, port },
      configOf(route),
      { dstAddr: LOOPBACK, dstPort: route.targetPort },
    );
    const closed = closeOf(client);
    client.setNoDelay(!route.nagle);
    // tunnel-ssh leaves its local sockets' errors unhandled, which would end the process.
    server.on('connection', (socket) => socket.setNoDelay(true).on('error', ignore));
    return {
      dial: () => connectTo(port, FORWARD_HOST),
      close: () => {
        server.close();
        client.end();
        return closed;
      },
      pids: [],
    };
  };
}
