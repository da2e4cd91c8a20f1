// `-R port`: a SOCKS5 proxy that listens on a host, and connects from here.
import { canonicalHost, type Endpoint } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import type { BoundListener } from '../../index.js';
import { allowing, isLoopback, type Target } from '../../proxy/access.js';
import { listenRemotely, type ListeningHost } from '../../proxy/listener.js';
import { serveClient } from '../../proxy/serve.js';
import { socks5 } from '../../proxy/socks5.js';
import type { Destination } from '../destinations.js';
import { report } from '../output/report.js';

const CONNECT_MS = 30_000;

/** PermitRemoteOpen: `any`, `none`, or a list of host:port in which either part may be `*`. */
function permits(list: string, to: Target): boolean {
  return list.split(' ').some((entry) => {
    const [, host = '', port] = /^\[?(.*?)\]?:([^:]+)$/.exec(entry) ?? [];
    const isHost = host === '*' || canonicalHost(host) === to.host;
    return entry === 'any' || (isHost && (port === '*' || Number(port) === to.port));
  });
}

export function serveRemoteSocks(
  remote: ListeningHost,
  at: Endpoint,
  destination: Destination,
  isOpen: boolean,
): Promise<BoundListener> {
  // A reload may change the list.
  const list = (): string => destination.settings.get('permitremoteopen')?.[0] ?? 'any';
  const access = { allows: allowing((to) => permits(list(), to)) };
  return listenRemotely(remote, { at, connectMs: CONNECT_MS, onError: ignore }, async (client) => {
    // With `GatewayPorts yes`, sshd listens on every interface, whatever it is asked for, and does not say so.
    if (isOpen || 'path' in at || isLoopback(client.socket.remoteAddress ?? ''))
      return serveClient(client, socks5, access);
    report.warn(
      `${destination.name}: the SOCKS5 proxy refuses clients from other machines. To serve them, add --insecure-open-proxy`,
    );
    client.socket.destroy();
  });
}
