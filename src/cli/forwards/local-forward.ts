import { canonicalHost, formatAddress, type Endpoint } from '../../core/address.js';
import { configError } from '../../core/check.js';
import { isHostLocal } from '../../core/ip-address.js';
import type { BoundListener, Dialer, TunnelError } from '../../index.js';
import { forwardLocal, serveHttpConnect, serveSocks5 } from '../../proxy/index.js';
import { isOn } from '../../ssh-config/ssh-settings.js';
import { formatPurpose } from '../args/forward-spec.js';
import type { Destination } from '../destinations.js';
import { report } from '../output/report.js';
import { openListener } from './bind.js';
import type { PlannedForward, Running } from './forward-plan.js';

/**
 * The destinations that may carry a connection: those that have the forward. A target such as localhost is a different
 * place on each, so it needs --replicas, unless it is a destination's own address. Behind a proxy, that
 * proves nothing: each of several reverse tunnels on one jump host is at localhost.
 */
export function hostsFor(
  { label, destinations }: { label: string; destinations: Destination[] },
  target: Endpoint,
  replicas: boolean,
): string[] {
  const isOnePlace = replicas || destinations.length === 1 || !isHostLocal(target);
  const address = 'host' in target ? canonicalHost(target.host) : undefined;
  const fit = destinations.filter(
    ({ host: { host, jump, via } }) => isOnePlace || (canonicalHost(host) === address && !jump && !via),
  );
  if (fit.length > 0) return fit.map(({ name }) => name);
  throw configError(
    `${label}: ${formatAddress(target)} is a different place on each destination. ` +
      'Give one destination, or add --replicas if any of them will do',
  );
}

export async function openLocalForward(
  forward: PlannedForward,
  { args, pool, signal, listeners }: Running,
): Promise<BoundListener> {
  const { replicas, insecureOpenProxy } = args;
  const { label, to, destinations } = forward;
  const [{ settings }] = destinations;
  const dialer: Dialer = {
    dial(asked, options) {
      // A reload may have changed the target.
      const target = typeof forward.to === 'object' ? forward.to : (asked as Endpoint);
      return pool.dial(target, { ...options, hosts: hostsFor(forward, target, replicas) });
    },
  };
  // The pool's events tell of every other failure.
  const onError = ({ reason, message }: TunnelError): void => {
    if (reason === 'config') report.info(message);
  };
  const listen = (at: Endpoint): Promise<BoundListener> => {
    if (typeof to === 'object') return forwardLocal(dialer, { listen: at, to });
    const serve = to === 'socks' ? serveSocks5 : serveHttpConnect;
    return serve(dialer, { listen: at, insecureOpenProxy, onError });
  };
  const isGateway = 'port' in forward.listen && isOn(settings, 'gatewayports');
  const at = isGateway ? { host: '*', ...forward.listen } : forward.listen;
  const listener = await openListener(label, formatPurpose(forward), at, settings, listen);
  if (signal.aborted) await listener.close({ drainMs: 0 });
  signal.throwIfAborted();
  listeners.add(listener);
  return listener;
}
