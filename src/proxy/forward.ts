import { connect, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import {
  parseAddress,
  parseListenAddress,
  type Address,
  type BoundAddress,
  type Endpoint,
} from '../core/address.js';
import { checkObject, wrongValue } from '../core/check.js';
import { afterRunTime } from '../core/time/clock.js';
import { type BoundListener, boundListener, checkDialer, drainMsOf, type Dialer } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { checkLocalPath, resolveLocal } from './bind.js';
import { checkOnError, cutReporter, dialFailure, type OnError } from './client-errors.js';
import { listenLocally, SOCKET_OPTIONS } from './listener.js';
import { OpenSockets } from './open-sockets.js';
import { splice } from './splice.js';

const LOCAL_CONNECT_MS = 10_000;

export interface ForwardOptions {
  /** Where to accept connections. A bare port binds 127.0.0.1, and port 0 takes a free one. */
  listen: Address | number;
  /** Where each connection goes. */
  to: Address;
  /** Hears once of each client that could not be served, or whose stream was cut. */
  onError?(error: TunnelError): void;
}

/** A tunnel, or `pool.host(name)`. */
export interface ListeningHost {
  listen(at: Address, onSocket: (socket: Duplex) => void): Promise<BoundListener>;
}

function checkForward(caller: string, options: unknown): { at: Endpoint; to: Endpoint; onError: OnError } {
  const { listen, to, onError } = checkObject(`the options of ${caller}`, options, [
    'listen',
    'to',
    'onError',
  ]);
  return {
    at: parseListenAddress('listen', listen),
    to: parseAddress('to', to),
    onError: checkOnError(onError),
  };
}

/** Like `ssh -L`: listens here, and dials `to` for each client. The port stays bound while tunnels come and go. */
export async function forwardLocal<At extends Address | number>(
  dialer: Dialer,
  options: ForwardOptions & { listen: At },
): Promise<BoundListener<BoundAddress<At>>> {
  checkDialer('dialer', dialer);
  const { at, to, onError } = checkForward('forwardLocal', options);
  return listenLocally<At>(dialer, { at: await resolveLocal(at), onError }, (client) => client.connectTo(to));
}

function connectLocally(to: Endpoint): Socket {
  const socket = connect({ ...to, ...SOCKET_OPTIONS });
  const cancel = afterRunTime(LOCAL_CONNECT_MS, () => {
    const message = `no connection within ${formatMs(LOCAL_CONNECT_MS)}`;
    socket.destroy(new TunnelError('timeout', message, { phase: 'connect' }));
  });
  return socket.once('connect', cancel).once('close', cancel);
}

/** Like `ssh -R`: listens on the host, and connects each client to `to` from this machine. */
export async function forwardRemote<At extends Address | number>(
  remote: ListeningHost,
  options: ForwardOptions & { listen: At },
): Promise<BoundListener<BoundAddress<At>>> {
  if (typeof (remote as Partial<ListeningHost> | null | undefined)?.listen !== 'function') {
    throw wrongValue('remote', 'a tunnel or pool.host(name)', remote);
  }
  const { at, to, onError } = checkForward('forwardRemote', options);
  checkLocalPath('to', to);

  const targets = new OpenSockets();
  const report = targets.untilCut(onError);
  const listener = await remote.listen(at, (socket) => {
    socket.allowHalfOpen = true;
    const target = connectLocally(to);
    targets.add(target);
    let isConnected = false;
    target.once('connect', () => (isConnected = true));
    const reportCut = cutReporter(to, target, report);
    splice(socket, target, (error, failed) =>
      reportCut(failed === target && !isConnected ? dialFailure(to, error) : error, failed),
    );
  });

  return boundListener({
    // The host may grant another port after a reconnect, if it was left to choose.
    get address() {
      return listener.address;
    },
    async close(closeOptions) {
      await Promise.all([targets.drain(drainMsOf(closeOptions)), listener.close(closeOptions)]);
    },
  }) as BoundListener<BoundAddress<At>>;
}
