import { randomUUID } from 'node:crypto';
import { onAbort } from '../../core/abort.js';
import { type Endpoint, parseAddress } from '../../core/address.js';
import { checkMs, checkObject, checkSignal, optional } from '../../core/check.js';
import { hostError, type Phase, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import { AFTER_REFUSAL_MS } from '../../core/time/backoff.js';
import { afterRunTime, afterWallTime } from '../../core/time/clock.js';
import { boundedWait, sleep } from '../../core/time/deadline.js';
import type { OpenTunnel } from '../../ssh/attempt/attempt.js';
import { type HostSettings, hostSettings } from '../../ssh/settings.js';
import type { HostOptions } from '../../ssh/types.js';
import type { HostKeyPolicy } from '../../trust/host-keys/policy.js';
import { Check } from '../check.js';
import { isRefusedLogin } from '../host/connect-policy.js';
import type { Release } from '../host/host.js';
import type { OnDemandSettings } from '../options.js';
import type { CheckResult } from '../types.js';
import { ExpiringMap } from './expiring-map.js';
import { HostSemaphore } from './host-semaphore.js';
import { defaultsFor, entryFor, resourcesForTenant } from './tenant-settings.js';
import { loginOf } from './tenant.js';

const TRUSTS_NO_HOST: HostKeyPolicy = {
  verify: () => ({ reason: 'host-key-unknown', detail: 'Confirm that it is the right one, and pin it' }),
};

/** The reason with which a check is aborted at its deadline. A `timeout` error would leave its key being decrypted. */
const LATE = new Error('the check is late');

/**
 * The checks of an on-demand pool. They share its options with the tenants, and nothing else: they have `maxHosts` places
 * of their own, since taking a tenant's would make that tenant leave or wait.
 */
export class TenantChecks {
  readonly #settings: OnDemandSettings;
  readonly #open: OpenTunnel;
  readonly #loggedIn: (login: string) => void;
  readonly #places: HostSemaphore;
  /** When each login that a host has just refused may be sent again. */
  readonly #holds = new ExpiringMap<string, number>(AFTER_REFUSAL_MS);
  readonly #closing = new AbortController();
  /** Those that wait too, for a place or to repeat a login. */
  readonly #running = new Set<Promise<unknown>>();

  constructor(settings: OnDemandSettings, open: OpenTunnel, loggedIn: (login: string) => void) {
    this.#loggedIn = loggedIn;
    this.#settings = settings;
    this.#open = open;
    this.#places = new HostSemaphore(settings.maxHosts);
  }

  /** Rejects only with the reason of the caller's signal. */
  async check(host: unknown, options: unknown): Promise<CheckResult> {
    // The pool's own functions are told this id. A name from the entry could be that of another tenant.
    const id = `check-${randomUUID()}`;
    const check = new Check('');
    const { result } = check;
    let signal: AbortSignal | undefined;
    try {
      const given = checkObject('the options of check', options, ['target', 'signal', 'timeoutMs']);
      signal = optional('signal', given.signal, checkSignal);
      signal?.throwIfAborted();
      const settings = this.#settle(id, host);
      const { name } = Object(host) as Partial<HostOptions>;
      result.destination =
        typeof host === 'string' ? host : typeof name === 'string' ? name : settings.address;
      const target = optional('target', given.target, parseAddress);
      const timeoutMs = optional('timeoutMs', given.timeoutMs, checkMs);
      const running = this.#run(check, settings, target, signal, timeoutMs);
      this.#running.add(running);
      await running.finally(() => this.#running.delete(running));
    } catch (error) {
      signal?.throwIfAborted();
      if (!(error instanceof TunnelError)) throw error;
      check.fail(error);
    }
    if (result.hostKey?.host === id) result.hostKey.host = result.destination;
    return result;
  }

  /** Fails every check with this error, and resolves when their tunnels are closed. */
  async close(error: TunnelError): Promise<void> {
    this.#closing.abort(error);
    await Promise.allSettled(this.#running);
    this.#holds.clear();
  }

  #settle(id: string, host: unknown): HostSettings {
    const defaults = defaultsFor(id, this.#settings);
    const entry = entryFor(id, host);
    const { hostKeys = defaults.hostKeys, jump = [] } = Object(entry) as Partial<HostOptions>;
    if (hostKeys === undefined) {
      defaults.hostKeys = TRUSTS_NO_HOST;
      // With no jump host, nobody is logged in to. So a form can show the key before it asks for the rest.
      if ([jump, defaults.jumps].flat().length === 0) {
        defaults.username ??= id;
        defaults.logins = () => Promise.resolve([]);
      }
    }
    const settings = hostSettings(entry, defaults);
    return { ...settings, label: settings.address };
  }

  async #run(
    check: Check,
    settings: HostSettings,
    target: Endpoint | undefined,
    callerSignal: AbortSignal | undefined,
    timeoutMs: number | undefined,
  ): Promise<void> {
    this.#closing.signal.throwIfAborted();
    if (this.#running.size >= this.#settings.maxHosts + this.#settings.waitingDials)
      throw hostError(settings, 'overloaded', 'too many checks are waiting (limits.waitingDials)', {
        phase: 'wait',
      });
    const stop = new AbortController();
    const { signal } = stop;
    const ms = timeoutMs ?? settings.deadlines.dialMs;
    const cleanUps = [
      (timeoutMs === undefined ? afterRunTime : afterWallTime)(ms, () => stop.abort(LATE)),
      ...[callerSignal, this.#closing.signal].map((each) => onAbort(each, () => stop.abort(each?.reason))),
    ];
    const login = loginOf(settings);
    let awaited = 'the host has just refused this login, and may ban a client that repeats it at once';
    try {
      await this.#awaitHold(login, signal);
      awaited = 'too many checks are running (maxHosts)';
      await this.#takePlace(signal, cleanUps);
      const { hedgeMs } = this.#settings;
      const resources = resourcesForTenant(this.#settings);
      await check.run(settings, target, { open: this.#open, resources, hedgeMs, signal });
    } catch (error) {
      if (error instanceof TunnelError && isRefusedLogin(error)) this.#hold(login);
      if (error instanceof TunnelError || signal.reason !== LATE) throw error;
      const { phase } = check;
      const causes: Partial<Record<Phase, string>> = { wait: awaited, channel: 'the target gave no answer' };
      const why = causes[phase] ?? `it was in the ${phase} phase`;
      throw hostError(settings, 'timeout', `the check did not finish within ${formatMs(ms)}: ${why}`, {
        phase,
      });
    } finally {
      // Only a login sets the fingerprint.
      if (check.result.fingerprint) {
        this.#holds.delete(login);
        this.#loggedIn(login);
      }
      for (const cleanUp of cleanUps) cleanUp();
    }
  }

  #hold(login: string): void {
    this.#holds.set(login, performance.now() + AFTER_REFUSAL_MS);
  }

  /**
   * A ban would lock out the tenant's own tunnels too. The check waits and does not fail, since the customer may just have
   * authorized the key. Of several that wait, one goes at a time.
   */
  async #awaitHold(login: string, signal: AbortSignal): Promise<void> {
    let until = this.#holds.get(login);
    if (until === undefined) return;
    for (; until !== undefined; until = this.#holds.get(login))
      await sleep(Math.max(1, until - performance.now()), signal);
    this.#hold(login);
  }

  #takePlace(signal: AbortSignal, releases: Release[]): Promise<void> {
    return boundedWait({
      signal,
      start: (resolve) =>
        this.#places.wait((release) => {
          releases.push(release);
          resolve();
        }),
    });
  }
}
