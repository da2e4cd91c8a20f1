import {
  parseAddress,
  parseListenAddress,
  type Address,
  type BoundAddress,
  type Endpoint,
} from '../core/address.js';
import { checkObject, wrongValue } from '../core/check.js';
import { type BoundListener, checkDialer, type Dialer } from '../core/dialer.js';
import type { TunnelError } from '../core/errors.js';
import { checkLocalPath, resolveListen } from './bind.js';
import { checkOnError, type OnError } from './client-errors.js';
import { listenLocally, listenRemotely, type ListeningHost } from './listener.js';

const LOCAL_CONNECT_MS = 10_000;

export interface ForwardOptions {
  /** Where to accept connections. A bare port binds loopback, and port 0 takes a free one. */
  listen: Address | number;
  /** Where each connection goes. */
  to: Address;
  /** Hears once of each client that could not be served, or whose stream was cut. */
  onError?(error: TunnelError): void;
}

function checkForward(caller: string, options: unknown): { at: Endpoint; to: Endpoint; onError: OnError } {
  const given = checkObject(`the options of ${caller}`, options, ['listen', 'to', 'onError']);
  return {
    at: parseListenAddress('listen', given.listen),
    to: parseAddress('to', given.to),
    onError: checkOnError(given.onError),
  };
}

/**
 * Like `ssh -L`: listens here, and dials `to` for each client. The port stays bound while tunnels come and go. Only the
 * pool's `limits` bound the number of clients.
 */
export async function forwardLocal<At extends Address | number>(
  dialer: Dialer,
  options: ForwardOptions & { listen: At },
): Promise<BoundListener<BoundAddress<At>>> {
  checkDialer('dialer', dialer);
  const { to, onError } = checkForward('forwardLocal', options);
  const at = await resolveListen(options.listen);
  return listenLocally<At>(dialer, { at, onError }, (client) => client.connectTo(to));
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
  const asked = typeof options.listen === 'number' ? options.listen : at;
  return listenRemotely<At>(remote, { at: asked, connectMs: LOCAL_CONNECT_MS, onError }, (client) =>
    client.connectTo(to),
  );
}
