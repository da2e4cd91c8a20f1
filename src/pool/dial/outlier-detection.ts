import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { dropOldest } from '../../core/weak-cache.js';
import type { Host } from '../host/host.js';
import type { EjectionState } from './hedge-policy.js';

const log = logger('pool');

const FIRST_EJECTION_MS = 5000;
const MAX_EJECTION_MS = 300_000;
const MAX_TARGETS = 1024;

interface Ejection {
  ms: number;
  until: number;
}

function keyOf(target: Endpoint): string {
  return formatAddress('host' in target ? { ...target, host: canonicalHost(target.host) } : target);
}

/**
 * Remembers which hosts have failed a target. Such a host has the fewest sockets, or the first place in a route, and would
 * otherwise attract every dial. An ejected host goes last for that target, and is still used if no other is left.
 */
export class OutlierDetection {
  readonly #targets = new Map<string, WeakMap<Host, Ejection>>();

  stateOf(target: Endpoint, host: Host): EjectionState {
    const ejection = this.#ejections(target)?.get(host);
    if (!ejection) return 'clean';
    const overMs = performance.now() - ejection.until;
    if (overMs < 0) return 'ejected';
    return overMs < MAX_EJECTION_MS ? 'suspect' : 'clean';
  }

  /** The host has reached the target. */
  clear(target: Endpoint, host: Host): void {
    this.#ejections(target)?.delete(host);
  }

  /** The target itself may be to blame, but the next dial should not spend all its tries on the same hosts. */
  suspect(target: Endpoint, host: Host): void {
    if (this.stateOf(target, host) === 'clean') this.#note(target, host, 0);
  }

  /** Gives the time for which it goes last, or nothing if it does already: dials that failed together count once. */
  eject(target: Endpoint, host: Host): number | undefined {
    const state = this.stateOf(target, host);
    if (state === 'ejected') return undefined;
    const lastMs = state === 'suspect' ? (this.#ejections(target)?.get(host)?.ms ?? 0) : 0;
    const ms = Math.min(MAX_EJECTION_MS, Math.max(FIRST_EJECTION_MS, 2 * lastMs));
    this.#note(target, host, ms);
    return ms;
  }

  /** `winner` has reached the target in a dial that the host failed, so the fault is the host's. */
  blame(target: Endpoint, host: Host, cause: TunnelError, winner: Host): void {
    const ms = this.eject(target, host);
    if (ms === undefined) return;
    const message = `it goes last for ${keyOf(target)} for ${formatMs(ms)}, as ${winner.name} reached that and it did not: ${cause.withoutHostName}`;
    const error = hostError(host, cause.reason, message, { phase: cause.phase, cause });
    log(error.message);
    // Until its stack is read, an error holds the objects of each frame, and through them the caller's context.
    for (const each of [error, cause]) String(each.stack);
    host.report(error);
  }

  #ejections(target: Endpoint): WeakMap<Host, Ejection> | undefined {
    return this.#targets.size === 0 ? undefined : this.#targets.get(keyOf(target));
  }

  #note(target: Endpoint, host: Host, ms: number): void {
    const key = keyOf(target);
    const ejections = this.#targets.get(key) ?? new WeakMap<Host, Ejection>();
    ejections.set(host, { ms, until: performance.now() + ms });
    this.#targets.delete(key);
    this.#targets.set(key, ejections);
    dropOldest(this.#targets, MAX_TARGETS);
  }
}
