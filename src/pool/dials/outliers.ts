import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { dropOldest } from '../../core/weak-cache.js';
import type { Allowed } from '../hosts/free-hosts.js';
import type { Supervisor } from '../hosts/supervisor.js';

const log = logger('pool');

const FIRST_PENALTY_MS = 5000;
const MAX_PENALTY_MS = 300_000;
const MAX_TARGETS = 1024;

interface Penalty {
  ms: number;
  until: number;
}

function keyOf(target: Endpoint): string {
  return formatAddress('host' in target ? { ...target, host: canonicalHost(target.host) } : target);
}

/**
 * Remembers which host failed a target that another host reached. Such a host has the fewest sockets, and would
 * otherwise attract every dial. A target that fails everywhere counts against no host.
 */
export class Outliers {
  readonly #targets = new Map<string, WeakMap<Supervisor, Penalty>>();

  /** Tells the hosts that go last for this target, if there may be any. */
  of(target: Endpoint): Allowed | undefined {
    const penalties = this.#penalties(target);
    if (!penalties) return undefined;
    const now = performance.now();
    return (host) => (penalties.get(host)?.until ?? 0) > now;
  }

  /** `winner` has reached the target, in a dial that these hosts had failed. */
  reached(target: Endpoint, winner: Supervisor, failures: ReadonlyMap<Supervisor, TunnelError>): void {
    this.#penalties(target)?.delete(winner);
    for (const [host, error] of failures) if (host !== winner) this.#penalize(target, host, error, winner);
  }

  #penalties(target: Endpoint): WeakMap<Supervisor, Penalty> | undefined {
    return this.#targets.size === 0 ? undefined : this.#targets.get(keyOf(target));
  }

  #penalize(target: Endpoint, host: Supervisor, cause: TunnelError, winner: Supervisor): void {
    const key = keyOf(target);
    const penalties = this.#targets.get(key) ?? new WeakMap<Supervisor, Penalty>();
    const [last, now] = [penalties.get(host), performance.now()];
    // Dials that failed together count once.
    if (last && last.until > now) return;
    const ms =
      last && now - last.until < MAX_PENALTY_MS ? Math.min(MAX_PENALTY_MS, 2 * last.ms) : FIRST_PENALTY_MS;
    penalties.set(host, { ms, until: now + ms });
    this.#targets.delete(key);
    this.#targets.set(key, penalties);
    dropOldest(this.#targets, MAX_TARGETS);

    const message = `it goes last for ${key} for ${formatMs(ms)}, as ${winner.name} reached that and it did not: ${cause.withoutHostName}`;
    const error = hostError(host.settings, cause.reason, message, { phase: cause.phase, cause });
    log(error.message);
    // In any other state, lastError says why the host is down.
    if (host.state === 'ready') host.lastError = error;
  }
}
