import type { Dialer, BoundListener, TunnelPool } from '../../index.js';
import { forwardLocal, serveHttpConnect, serveSocks5 } from '../../proxy/index.js';
import type { Arguments } from '../args/arguments.js';
import { bind } from './bind.js';
import { isOn } from '../destinations.js';
import type { PlannedForward } from './forward-plan.js';
import { formatPurpose, type Endpoint } from '../args/forward-spec.js';
import { report } from '../output/report.js';

export async function openLocalForward(
  pool: TunnelPool,
  forward: PlannedForward,
  { insecureOpenProxy }: Arguments,
  listeners: Set<BoundListener>,
): Promise<void> {
  const { label, to, destinations } = forward;
  const [destination] = destinations;
  // A forward that only some destinations are configured with must not leave through the others.
  const hosts = destinations.map(({ name }) => name);
  const dialer: Dialer = { dial: (target, options) => pool.dial(target, { ...options, hosts }) };
  const listen = (at: Endpoint): Promise<BoundListener> => {
    if (to === 'socks') return serveSocks5(dialer, { listen: at, insecureOpenProxy });
    if (to === 'http-connect') return serveHttpConnect(dialer, { listen: at, insecureOpenProxy });
    return forwardLocal(dialer, { listen: at, to });
  };
  const isGateway = 'port' in forward.listen && isOn(destination, 'gatewayports');
  const at = isGateway ? { host: '*', ...forward.listen } : forward.listen;
  const addresses = await bind({ label, at, destination, listen }, listeners);
  report.info(`listening on ${addresses}: ${formatPurpose(forward)}`);
}
