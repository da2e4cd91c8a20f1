import type { Dialer, Listener, TunnelPool } from '../index.js';
import { forwardLocal, serveHttpConnect, serveSocks5 } from '../proxy/index.js';
import type { Arguments } from './arguments.js';
import { bind } from './bind.js';
import { isOn } from './destinations.js';
import type { PlannedForward } from './forward-plan.js';
import { formatPurpose, type Endpoint } from './forward-spec.js';
import { report } from './report.js';

/** A forward that only some destinations are configured with must not leave through the others. */
function dialerFor(pool: TunnelPool, names: string[]): Dialer {
  return {
    dial(to, options) {
      const hosts = pool.status();
      if (names.length === hosts.length) return pool.dial(to, options);
      const ready = hosts.find(({ name, state }) => state === 'ready' && names.includes(name));
      return pool.host(ready?.name ?? names[0] ?? '').dial(to, options);
    },
  };
}

export async function openLocalForward(
  pool: TunnelPool,
  forward: PlannedForward,
  { insecureOpenProxy }: Arguments,
  listeners: Set<Listener>,
): Promise<void> {
  const { label, to, destinations } = forward;
  const [destination] = destinations;
  const dialer = dialerFor(
    pool,
    destinations.map(({ name }) => name),
  );
  const listen = (at: Endpoint): Promise<Listener> => {
    if (to === 'socks') return serveSocks5(dialer, { listen: at, insecureOpenProxy });
    if (to === 'http-connect') return serveHttpConnect(dialer, { listen: at, insecureOpenProxy });
    return forwardLocal(dialer, { listen: at, to });
  };
  const isGateway = 'port' in forward.listen && isOn(destination, 'gatewayports');
  const at = isGateway ? { host: '*', ...forward.listen } : forward.listen;
  const addresses = await bind({ label, at, destination, listen }, listeners);
  report.info(`listening on ${addresses}: ${formatPurpose(forward)}`);
}
