import type { Duplex } from 'node:stream';
import {
  TunnelError,
  type Address,
  type Dialer,
  type DialOptions,
  type Listener,
  type TunnelPool,
} from '../../index.js';
import { forwardLocal, serveHttpConnect, serveSocks5 } from '../../proxy/index.js';
import type { Arguments } from '../args/arguments.js';
import { bind } from './bind.js';
import { isOn } from '../destinations.js';
import type { PlannedForward } from './forward-plan.js';
import { formatPurpose, type Endpoint } from '../args/forward-spec.js';
import { report } from '../output/report.js';

/** Takes the first socket that any of them gives, and fails as the first of them did if none does. */
async function dialAny(dialers: Dialer[], to: Address, options: DialOptions = {}): Promise<Duplex> {
  const race = new AbortController();
  const signal = AbortSignal.any([race.signal, ...(options.signal ? [options.signal] : [])]);
  const dials = dialers.map(async (dialer) => {
    const socket = await dialer.dial(to, { ...options, signal }).catch((error: unknown) => {
      // As in the pool, a target's refusal is final.
      if (error instanceof TunnelError && error.reason.startsWith('target-')) race.abort(error);
      throw error;
    });
    if (signal.aborted) socket.destroy();
    signal.throwIfAborted();
    race.abort(new Error('another destination was first'));
    return socket;
  });
  return Promise.any(dials).catch((failure: unknown) => {
    throw signal.aborted ? signal.reason : (failure as AggregateError).errors[0];
  });
}

/** A forward that only some destinations are configured with must not leave through the others. */
function dialerFor(pool: TunnelPool, names: string[]): Dialer {
  return {
    dial(to, options) {
      const hosts = pool.status();
      if (names.length === hosts.length) return pool.dial(to, options);
      const ready = hosts.find(({ name, state }) => state === 'ready' && names.includes(name));
      if (ready) return pool.host(ready.name).dial(to, options);
      const all = names.map((name) => pool.host(name));
      return dialAny(all, to, options);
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
