import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { dropOldest } from '../../core/weak-cache.js';
import type { Supervisor } from '../hosts/supervisor.js';

const log = logger('pool');

const FIRST_PENALTY_MS = 5000;
const MAX_PENALTY_MS = 300_000;
const MAX_TARGETS = 1024;

interface Penalty {
  ms: number;
  until: number;
}

/** `suspect`: it has failed the target lately, and its penalty is over or no other host did better. */
export type Standing = 'clean' | 'suspect' | 'penalized';

function keyOf(target: Endpoint): string {
  return formatAddress('host' in target ? { ...target, host: canonicalHost(target.host) } : target);
}

/**
 * Remembers which host failed a target that another host reached. Such a host has the fewest sockets, and would
 * otherwise attract every dial. A target that fails everywhere moves no host to the end.
 */
export class Outliers {
  readonly #targets = new Map<string, WeakMap<Supervisor, Penalty>>();

  standingOf(target: Endpoint, host: Supervisor): Standing {
    const penalty = this.#penalties(target)?.get(host);
    if (!penalty) return 'clean';
    const overMs = performance.now() - penalty.until;
    if (overMs < 0) return 'penalized';
    return overMs < MAX_PENALTY_MS ? 'suspect' : 'clean';
  }

  /** A dial has failed on all of these. The next should not spend all its tries on the same. */
  failed(target: Endpoint, hosts: Iterable<Supervisor>): void {
    for (const host of hosts) {
      if (this.standingOf(target, host) === 'clean') this.#note(target, host, 0);
    }
  }

  /** `winner` has reached the target, in a dial that these hosts had failed. */
  reached(target: Endpoint, winner: Supervisor, failures: ReadonlyMap<Supervisor, TunnelError>): void {
    this.#penalties(target)?.delete(winner);
    for (const [host, error] of failures) if (host !== winner) this.#penalize(target, host, error, winner);
  }

  #penalties(target: Endpoint): WeakMap<Supervisor, Penalty> | undefined {
    return this.#targets.size === 0 ? undefined : this.#targets.get(keyOf(target));
  }

  #note(target: Endpoint, host: Supervisor, ms: number): void {
    const key = keyOf(target);
    const penalties = this.#targets.get(key) ?? new WeakMap<Supervisor, Penalty>();
    penalties.set(host, { ms, until: performance.now() + ms });
    this.#targets.delete(key);
    this.#targets.set(key, penalties);
    dropOldest(this.#targets, MAX_TARGETS);
  }

  #penalize(target: Endpoint, host: Supervisor, cause: TunnelError, winner: Supervisor): void {
    const standing = this.standingOf(target, host);
    // Dials that failed together count once.
    if (standing === 'penalized') return;
    const lastMs = standing === 'suspect' ? (this.#penalties(target)?.get(host)?.ms ?? 0) : 0;
    const ms = Math.min(MAX_PENALTY_MS, Math.max(FIRST_PENALTY_MS, 2 * lastMs));
    this.#note(target, host, ms);

    const message = `it goes last for ${keyOf(target)} for ${formatMs(ms)}, as ${winner.name} reached that and it did not: ${cause.withoutHostName}`;
    const error = hostError(host.settings, cause.reason, message, { phase: cause.phase, cause });
    log(error.message);
    // Until its stack is read, an error holds the objects of each frame, and through them the caller's context.
    for (const each of [error, cause]) String(each.stack);
    // In any other state, lastError says why the host is down.
    if (host.state === 'ready') host.lastError = error;
  }
}
