// Judges an open tunnel by a host-key policy other than the one that it logged in under.
import { underEither } from '../core/abort.js';
import { MAX_TIMER_MS } from '../core/check.js';
import { detached } from '../core/context.js';
import { hostError, TunnelError } from '../core/errors.js';
import type { HostKey } from '../core/host-key.js';
import { formatMs } from '../core/text.js';
import { afterWallTime, type Cancel } from '../core/time/clock.js';
import { orAbort, within } from '../core/time/deadline.js';
import { objectionTo } from '../trust/host-keys/verdict.js';
import type { Opened } from './channels/pending-opens.js';
import type { ChannelRequest } from './connection.js';
import { hostKeyContextOf, type HostSettings } from './settings.js';
import type { SshTunnel } from './tunnel.js';

type Distrust = Promise<TunnelError | undefined>;

/** Null once the tunnel is accepted. */
const verdicts = new WeakMap<SshTunnel, WeakMap<HostSettings, Distrust | null>>();

export function hasSamePolicies(one: HostSettings | undefined, other: HostSettings | undefined): boolean {
  return one === other || (one?.hostKeys === other?.hostKeys && hasSamePolicies(one?.jump, other?.jump));
}

/** `keys` are those of the host and then of its jump hosts, where they are known. */
async function judge(
  keys: readonly (HostKey | undefined)[],
  settings: HostSettings,
  signal: AbortSignal,
): Distrust {
  for (const [index, hop] of hopsOf(settings).entries()) {
    const key = keys[index];
    const objection = key && (await objectionTo(key, hop.hostKeys, hostKeyContextOf(hop, signal)));
    if (!objection) continue;
    const { reason, message, ...details } = objection;
    const hostKey = { type: key.type, blob: key.blob, fingerprint: key.fingerprint, host: hop.name };
    const text = hop === settings ? message : `jump host ${hop.label}: ${message}`;
    return hostError(settings, reason, text, { ...details, phase: 'handshake', hostKey });
  }
  return undefined;
}

function hopsOf(settings: HostSettings | undefined): HostSettings[] {
  return settings ? [settings, ...hopsOf(settings.jump)] : [];
}

/** Whether the policies of these settings accept the key in another call's error, and say so within `ms`. */
export async function acceptsKey(
  key: HostKey,
  settings: HostSettings,
  ms: number,
  signal?: AbortSignal,
): Promise<boolean> {
  if (signal?.aborted) return false;
  const keys = hopsOf(settings).map(({ name }) => (name === key.host ? key : undefined));
  // Node 20 may collect an `AbortSignal.timeout` that only an `AbortSignal.any` refers to, and that then never aborts.
  const late = new AbortController();
  const cancelTimer = afterWallTime(Math.min(ms, MAX_TIMER_MS), () => late.abort());
  try {
    return !(await underEither(late.signal, signal, (over) => orAbort(judge(keys, settings, over), over)));
  } catch {
    return false;
  } finally {
    cancelTimer();
  }
}

async function judgeInTime(tunnel: SshTunnel, settings: HostSettings): Distrust {
  if (tunnel.stopped) return tunnel.stopped;
  const over = new AbortController();
  const unwatch = tunnel.onStop((error) => over.abort(error));
  const ms = settings.deadlines.handshakeMs;
  const late = (): TunnelError =>
    hostError(settings, 'timeout', `the hostKeys policy gave no verdict within ${formatMs(ms)}`, {
      phase: 'handshake',
    });
  try {
    return await within(ms, over.signal, judge(tunnel.hostKeys, settings, over.signal), late);
  } catch (error) {
    over.abort(error);
    return error as TunnelError;
  } finally {
    unwatch();
  }
}

/**
 * Gives nothing if the policies of these settings are known to accept the tunnel's host and its jump hosts. Otherwise it
 * asks them, and resolves with their objection, if they have one.
 */
export function distrustOf(tunnel: SshTunnel, settings: HostSettings): Distrust | undefined {
  if (hasSamePolicies(tunnel.settings, settings)) return undefined;
  const known = verdicts.get(tunnel) ?? new WeakMap<HostSettings, Distrust | null>();
  verdicts.set(tunnel, known);
  if (known.has(settings)) return known.get(settings) ?? undefined;
  const distrust = detached(() => judgeInTime(tunnel, settings)).then((error) => {
    // A policy that refuses may change its mind, as when its user consents.
    if (error) known.delete(settings);
    else known.set(settings, null);
    return error;
  });
  known.set(settings, distrust);
  return distrust;
}

/** As `tunnel.open`, but the host hears nothing of the request until the policies of these settings accept it. */
export function openIfTrusted(
  tunnel: SshTunnel,
  settings: HostSettings,
  request: ChannelRequest,
  opened: Opened,
  slow: () => void,
): Cancel {
  const distrust = distrustOf(tunnel, settings);
  if (!distrust) return tunnel.open(request, opened, slow);
  let wanted = true;
  let cancel: Cancel | undefined;
  void distrust.then((objection) => {
    if (!wanted) return;
    try {
      if (objection) throw objection;
      cancel = tunnel.open(request, opened, slow);
    } catch (error) {
      if (!(error instanceof TunnelError)) throw error;
      opened(error);
    }
  });
  return () => {
    wanted = false;
    cancel?.();
  };
}
