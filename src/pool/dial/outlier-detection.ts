import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { dropOldest } from '../../core/weak-cache.js';
import type { Host } from '../host/host.js';
import type { EjectionState } from './hedge-policy.js';

const log = logger('pool');

const FIRST_EJECTION_MS = 5000;
/** To try such a host again costs a dial seconds, where a refusal costs it a round trip. */
const FIRST_TIMEOUT_EJECTION_MS = 30_000;
const MAX_EJECTION_MS = 300_000;
const MAX_TARGETS = 1024;

interface Target {
  ejections: WeakMap<Host, { ms: number; until: number }>;
  /** Weakly, since a host may be removed meanwhile. */
  timedOut: Map<string, WeakRef<Host>>;
}

function keyOf(target: Endpoint): string {
  return formatAddress('host' in target ? { ...target, host: canonicalHost(target.host) } : target);
}

/**
 * Remembers which hosts have failed a target. Such a host has the fewest sockets, or the first place in a route, and would
 * otherwise attract every dial. It goes last for that target, and is still used if no other is left.
 */
export class OutlierDetection {
  readonly #targets = new Map<string, Target>();

  stateOf(target: Endpoint, host: Host): EjectionState {
    const known = this.#find(target);
    if (known?.timedOut.get(host.id)?.deref() === host) return 'timed-out';
    const overMs = performance.now() - (known?.ejections.get(host)?.until ?? -Infinity);
    if (overMs < 0) return 'ejected';
    return overMs < MAX_EJECTION_MS ? 'suspect' : 'clean';
  }

  /** Whether it was ejected lately, and has not reached the target since. While the others are down, nothing renews that. */
  isKnownSick(target: Endpoint, host: Host): boolean {
    const { ms = 0, until = 0 } = this.#find(target)?.ejections.get(host) ?? {};
    return ms > 0 && performance.now() - until < MAX_EJECTION_MS;
  }

  /** The target itself may be to blame, but the next dial should not spend all its tries on the same hosts. */
  suspect(target: Endpoint, host: Host): void {
    if (this.stateOf(target, host) === 'clean')
      this.#entry(target).ejections.set(host, { ms: 0, until: performance.now() });
  }

  /** However rare the dials are, each then tries hosts that have not had their turn. */
  timedOut(target: Endpoint, host: Host): void {
    this.#entry(target).timedOut.set(host.id, new WeakRef(host));
  }

  /** Every host that a dial could use has had its turn, so they take turns again. */
  startOver(target: Endpoint): void {
    this.#find(target)?.timedOut.clear();
  }

  /** `winner` has reached the target, so the fault is with the hosts that failed this dial, or timed out before it. */
  reached(target: Endpoint, winner: Host, failures: Iterable<[Host, TunnelError]>): void {
    const known = this.#find(target);
    const timedOut = [...(known?.timedOut.values() ?? [])];
    known?.timedOut.clear();
    for (const [host, cause] of failures) {
      const ms = this.#eject(target, host, FIRST_EJECTION_MS);
      if (ms === undefined) continue;
      const message = `it goes last for ${keyOf(target)} for ${formatMs(ms)}, as ${winner.name} reached that and it did not: ${cause.withoutHostName}`;
      const error = hostError(host, cause.reason, message, { phase: cause.phase, cause });
      log(error.message);
      // Until its stack is read, an error holds the objects of each frame, and through them the caller's context.
      for (const each of [error, cause]) String(each.stack);
      host.report(error);
    }
    for (const host of timedOut.flatMap((each) => each.deref() ?? []))
      this.#eject(target, host, FIRST_TIMEOUT_EJECTION_MS);
    known?.ejections.delete(winner);
  }

  /** Gives the time for which it goes last, or nothing if it does already: dials that failed together count once. */
  #eject(target: Endpoint, host: Host, firstMs: number): number | undefined {
    const state = this.stateOf(target, host);
    if (state === 'ejected') return undefined;
    const { ejections } = this.#entry(target);
    const lastMs = state === 'suspect' ? (ejections.get(host)?.ms ?? 0) : 0;
    const ms = Math.min(MAX_EJECTION_MS, Math.max(firstMs, 2 * lastMs));
    ejections.set(host, { ms, until: performance.now() + ms });
    return ms;
  }

  #find(target: Endpoint): Target | undefined {
    return this.#targets.size === 0 ? undefined : this.#targets.get(keyOf(target));
  }

  #entry(target: Endpoint): Target {
    const key = keyOf(target);
    const known = this.#targets.get(key) ?? { ejections: new WeakMap(), timedOut: new Map() };
    this.#targets.delete(key);
    this.#targets.set(key, known);
    dropOldest(this.#targets, MAX_TARGETS);
    return known;
  }
}
