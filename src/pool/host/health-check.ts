import { onAbort, underEither } from '../../core/abort.js';
import { ignore } from '../../core/callback.js';
import { type Cancel } from '../../core/time/clock.js';
import { sleep, within } from '../../core/time/deadline.js';
import { checkDialOptions, type Dialer, dialStream } from '../../core/dialer.js';
import { hostError, quoteThrown, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { remoteOf } from '../../ssh/remote.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { HealthCheck } from '../options.js';
import type { TunnelSet } from './tunnel-set.js';

const log = logger('pool');

/** `saturated`: it ran out of time in a queue of the tunnel's own traffic, which says nothing of the host. */
export type Verdict = { name: 'passed' } | { name: 'failed' | 'saturated'; cause: unknown };

/** Dials through this tunnel alone. Whatever the probe leaves open is closed when it ends. */
function probeDialer(tunnel: SshTunnel, ended: AbortSignal): Dialer {
  const remote = remoteOf(tunnel);
  return {
    async dial(to, options) {
      const checked = checkDialOptions(options);
      const socket = await underEither(ended, checked.signal, (signal) =>
        dialStream(remote, to, { ...checked, signal }),
      );
      socket.unref();
      if (ended.aborted) socket.destroy();
      else onAbort(ended, () => socket.destroy());
      return socket;
    },
  };
}

/** Rejects only with the signal's reason. */
export async function probe(tunnel: SshTunnel, check: HealthCheck, signal: AbortSignal): Promise<Verdict> {
  signal.throwIfAborted();
  const { liveness, settings } = tunnel;
  const startedAt = performance.now();
  let queueMs = Infinity;
  liveness.ping((rttMs) => (queueMs = rttMs - liveness.baseRttMs));

  const ended = new AbortController();
  const context = { dialer: probeDialer(tunnel, ended.signal), host: settings.name, signal: ended.signal };
  const late = new TunnelError('timeout', `the probe did not end within ${formatMs(check.timeoutMs)}`, {
    phase: 'probe',
    host: settings.name,
  });
  try {
    await within(check.timeoutMs, signal, (async () => check.probe(context))(), () => late);
    return { name: 'passed' };
  } catch (cause) {
    ended.abort(cause);
    signal.throwIfAborted();
    // A probe takes a few round trips, each as slow as this ping's.
    const queued = queueMs > check.timeoutMs / 4 && liveness.lastHeardAt > startedAt + check.timeoutMs / 2;
    const name = cause === late && queued ? 'saturated' : 'failed';
    log(`${settings.label}: probe ${name}: ${quoteThrown(cause)}`);
    return { name, cause };
  } finally {
    ended.abort();
  }
}

export function unhealthy({ settings }: SshTunnel, what: string, cause: unknown): TunnelError {
  return hostError(settings, 'unhealthy', `${what}: ${quoteThrown(cause)}`, { phase: 'probe', cause });
}

/** The host that a health check is of. */
export interface ProbeTarget {
  readonly tunnels: TunnelSet;
  /** Set while it opens a tunnel. */
  readonly attempt: unknown;
  watch(changed: () => void): Cancel;
}

const isFit = (tunnel: SshTunnel): boolean => !tunnel.needsReplacement && !tunnel.full;

/** Whether a probe that has failed on this tunnel would do better on another of the host. */
function hasBetterThan(tunnel: SshTunnel, { tunnels, attempt }: ProbeTarget): boolean {
  return !isFit(tunnel) && (tunnels.members.some(isFit) || (tunnel.full && attempt !== undefined));
}

/** Gives no verdict if the tunnel is replaced, paused or lost meanwhile. */
async function probeWhileServing(
  host: ProbeTarget,
  tunnel: SshTunnel,
  check: HealthCheck,
  signal: AbortSignal,
): Promise<Verdict | undefined> {
  const stop = new AbortController();
  const watches = [
    onAbort(signal, () => stop.abort(signal.reason)),
    host.tunnels.onLeave(tunnel, () => stop.abort()),
    host.watch(() => tunnel.paused && stop.abort()),
  ];
  const verdict = await probe(tunnel, check, stop.signal).catch(() => undefined);
  for (const unwatch of watches) unwatch();
  signal.throwIfAborted();
  return verdict;
}

/** Probes the host, and calls `failed` whenever too many probes have failed in a row. Ends by rejecting, with the signal. */
export async function watchHealth(
  host: ProbeTarget,
  check: HealthCheck,
  signal: AbortSignal,
  failed: (error: TunnelError) => void,
): Promise<never> {
  const { tunnels } = host;
  let failures = 0;
  /** Probes in a row whose tunnel went silent under them. The first is no fault of the next tunnel. */
  let cutOff = 0;
  let unwatch: Cancel = ignore;
  // Hosts that connected together must not be probed together.
  for (let waitMs = Math.random() * check.intervalMs; ; waitMs = check.intervalMs) {
    await sleep(waitMs, signal);
    // The oldest if it can, so that probes keep no extra tunnel open.
    const tunnel = tunnels.members.find(isFit) ?? tunnels.best;
    if (!tunnel || tunnel.paused) continue;
    unwatch();
    unwatch = tunnels.onLeave(tunnel, () => (failures = 0));
    const verdict = await probeWhileServing(host, tunnel, check, signal);
    if (verdict?.name === 'passed') cutOff = failures = 0;
    else if (tunnel.silent && tunnel.needsReplacement && ++cutOff > check.failures) {
      const message = `evicted, as ${cutOff} probes in a row failed: each froze its tunnel`;
      failed(hostError(tunnel.settings, 'unhealthy', message, { phase: 'probe' }));
    } else if (verdict?.name === 'failed' && !hasBetterThan(tunnel, host) && ++failures >= check.failures) {
      failed(unhealthy(tunnel, `evicted, as the probe failed ${failures} times in a row`, verdict.cause));
    }
  }
}
