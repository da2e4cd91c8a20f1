// One try of a host, on a tunnel of its own: the command's `check`, and an on-demand pool's.
import { type Endpoint, formatAddress } from '../core/address.js';
import { LOGIN_PHASES, type Phase, TunnelError } from '../core/errors.js';
import type { HostKey } from '../core/host-key.js';
import { openResumable } from '../resume/resumption.js';
import { type OpenTunnel, openTunnel } from '../ssh/attempt/attempt.js';
import { remoteOf } from '../ssh/remote.js';
import { createResources, type PoolResources } from '../ssh/resources.js';
import { checkDefaults, type HostSettings, hostSettings } from '../ssh/settings.js';
import { HEDGE_MS } from '../ssh/silence.js';
import type { Host, PhasesMs } from '../ssh/types.js';
import type { CheckResult } from './types.js';

export interface CheckContext {
  open: OpenTunnel;
  resources: PoolResources;
  hedgeMs: number;
  signal: AbortSignal;
}

/** What a check has found so far. */
export class Check {
  readonly result: CheckResult;
  /**
   * The result gets these only after a login. Before that, a `resolve` that was completed would tell a stranger that a
   * private name exists.
   */
  readonly #phasesMs: PhasesMs = {};
  /** In a login, this is its first phase. */
  #stage: Phase = 'wait';

  constructor(destination: string) {
    this.result = { destination, ok: false, phasesMs: {} };
  }

  /** The phase that it is in. */
  get phase(): Phase {
    const last = LOGIN_PHASES.findLastIndex((phase) => phase in this.#phasesMs);
    return last < 0 || this.#stage === 'channel' ? this.#stage : (LOGIN_PHASES[last + 1] ?? 'auth');
  }

  /** Logs in once, and connects to the target. It rejects at the first failure, and leaves nothing open. */
  async run(settings: HostSettings, target: Endpoint | undefined, context: CheckContext): Promise<void> {
    const { open, resources, hedgeMs, signal } = context;
    const { result } = this;
    this.#stage = 'auth';
    await settings.unlockKeys?.(signal);
    this.#stage = settings.addressRules.length > 0 ? 'resolve' : 'connect';
    const tunnel = await openResumable(
      open,
      settings,
      { resources, signal, phasesMs: this.#phasesMs },
      hedgeMs,
    );
    try {
      const { phasesMs, serverVersion, fingerprint } = tunnel.info;
      const [{ type, blob }] = tunnel.hostKeys as [HostKey];
      const hostKey = { type, blob, fingerprint, host: settings.name };
      Object.assign(result, { phasesMs, serverVersion, fingerprint, hostKey });
      if (target) {
        this.#stage = 'channel';
        result.target = { address: formatAddress(target) };
        const startedAt = performance.now();
        (await remoteOf(tunnel).dial(target, { signal })).destroy();
        result.target.ms = performance.now() - startedAt;
      }
      result.ok = true;
    } finally {
      await tunnel.close();
    }
  }

  /** Takes no `cause`, which may hold what is only for the program's log. */
  fail({ reason, code, phase, retryable, message, option, hostKey }: TunnelError): void {
    this.result.error = {
      reason,
      code,
      ...(phase && { phase }),
      retryable,
      message,
      ...(option && { option }),
    };
    if (hostKey) this.result.hostKey = hostKey;
  }
}

/** Checks a host that the program itself has chosen. A person may be asked, so only its phases have deadlines. */
export async function checkOwnHost(
  destination: string,
  host: Host,
  target: Endpoint | undefined,
  signal: AbortSignal = new AbortController().signal,
): Promise<{ result: CheckResult; error?: TunnelError }> {
  const check = new Check(destination);
  const context = { open: openTunnel, resources: createResources({}), hedgeMs: HEDGE_MS, signal };
  try {
    await check.run(hostSettings(host, checkDefaults({})), target, context);
    return { result: check.result };
  } catch (error) {
    if (!(error instanceof TunnelError)) throw error;
    check.fail(error);
    return { result: check.result, error };
  }
}
