import { onAbort } from '../../core/abort.js';
import { sleep, within } from '../../core/time/deadline.js';
import { checkDialOptions, type Dialer, dialStream } from '../../core/dialer.js';
import { hostError, messageOf, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { remoteOf } from '../../ssh/remote.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { HealthCheck } from '../options.js';

const log = logger('pool');

/** `saturated`: it ran out of time in a queue of the tunnel's own traffic, which says nothing of the host. */
export type Verdict = { name: 'passed' } | { name: 'failed' | 'saturated'; cause: unknown };

/** Dials through this tunnel alone. Whatever the probe leaves open is closed when it ends. */
function probeDialer(tunnel: SshTunnel, ended: AbortSignal): Dialer {
  const remote = remoteOf(tunnel);
  return {
    async dial(to, options) {
      const checked = checkDialOptions(options);
      const signal = checked.signal ? AbortSignal.any([ended, checked.signal]) : ended;
      const socket = (await dialStream(remote, to, { ...checked, signal })).unref();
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
    log(`${settings.label}: probe ${name}: ${messageOf(cause)}`);
    return { name, cause };
  } finally {
    ended.abort();
  }
}

export function unhealthy({ settings }: SshTunnel, what: string, cause: unknown): TunnelError {
  return hostError(settings, 'unhealthy', `${what}: ${messageOf(cause)}`, { phase: 'probe', cause });
}

/** What outlasts a tunnel that is replaced. */
export interface HealthRecord {
  /** Probes in a row whose tunnel went silent under them. One is no fault of the next tunnel. */
  cutOff: number;
}

/**
 * Probes until too many fail in a row and `condemn` agrees, and resolves with the cause. Rejects only with the
 * signal's reason.
 */
export async function untilUnhealthy(
  tunnel: SshTunnel,
  check: HealthCheck,
  record: HealthRecord,
  condemn: (error: TunnelError) => boolean,
  signal: AbortSignal,
): Promise<TunnelError> {
  // The first was the old tunnel's alone, so it does not count.
  if (record.cutOff - 1 >= check.failures) {
    const error = unhealthy(
      tunnel,
      `evicted, as ${record.cutOff} probes in a row failed`,
      'each froze its tunnel',
    );
    if (condemn(error)) return error;
  }
  // Hosts that connected together must not be probed together.
  let waitMs = Math.random() * check.intervalMs;
  for (let failures = 0; ; waitMs = check.intervalMs) {
    await sleep(waitMs, signal);
    // A replacement ends this loop in mid-probe. Its count must stand before the next tunnel's loop begins.
    const countIfCutOff = (): void => {
      if (tunnel.silent) record.cutOff++;
    };
    const unwatch = onAbort(signal, countIfCutOff);
    const verdict = await probe(tunnel, check, signal).finally(unwatch);
    signal.throwIfAborted();
    if (verdict.name === 'passed') {
      record.cutOff = failures = 0;
      continue;
    }
    countIfCutOff();
    if (verdict.name === 'saturated' || ++failures < check.failures) continue;
    const error = unhealthy(tunnel, `evicted, as the probe failed ${failures} times in a row`, verdict.cause);
    if (condemn(error)) return error;
  }
}
