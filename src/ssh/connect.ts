import { checkObject, checkSignal, optional, optionError } from '../core/check.js';
import { boundedWait } from '../core/time/deadline.js';
import { DEFAULT_DRAIN, drainOf } from '../core/dialer.js';
import { hostError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { openTunnel } from './attempt/attempt.js';
import { remoteOf } from './remote.js';
import { checkDefaults, hostSettings, TUNNEL_OPTIONS } from './settings.js';
import { createResources, WINDOW_LIMITS } from './resources.js';
import type { SshTunnel } from './tunnel.js';
import type { ConnectOptions, Host, Tunnel } from './types.js';

/** Opens one tunnel, which never reconnects. `createPool` keeps hosts connected. */
export async function connect(host: Host, options?: ConnectOptions): Promise<Tunnel> {
  const given = checkObject('the options of connect', options, [...TUNNEL_OPTIONS, 'signal', 'limits']);
  const signal = optional('signal', given.signal, checkSignal);
  const resources = createResources(checkObject('limits', given.limits, WINDOW_LIMITS));
  const settings = hostSettings(host, checkDefaults(given));
  if (settings.resume)
    throw optionError('resume', 'needs a pool, since a tunnel from connect never reconnects');
  if (settings.unlockKeys) await settings.unlockKeys(signal ?? new AbortController().signal);
  const tunnel = await openTunnel(settings, { resources, signal, phasesMs: {} });
  return {
    ...remoteOf(tunnel),
    info: tunnel.info,
    closed: tunnel.closed,
    ping: () => ping(tunnel),
    close: async (closeOptions) => tunnel.drain(drainOf(closeOptions)),
    [Symbol.asyncDispose]: () => tunnel.drain(DEFAULT_DRAIN),
  };
}

function ping(tunnel: SshTunnel): Promise<number> {
  const { settings } = tunnel;
  return boundedWait({
    defaultMs: settings.keepalive.timeoutMs,
    late: (ms) =>
      hostError(settings, 'timeout', `no answer to a keepalive ping within ${formatMs(ms)}`, {
        phase: 'keepalive',
      }),
    start(resolve, reject) {
      const unwatch = tunnel.onStop(reject);
      tunnel.liveness.sendPing(resolve);
      return unwatch;
    },
  });
}
