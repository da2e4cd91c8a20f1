import { NEAR_MS } from '../../ssh/liveness.js';
import { LoadIndex } from './load-index.js';
import type { Host } from './host.js';

export type Allowed = (host: Host) => boolean;

const UNMEASURED = 0;

/** Each band of round trips is twice as far as the one before it. */
function bandOf({ tunnels }: Host): number {
  const distanceMs = tunnels.oldest?.liveness.distanceMs;
  return distanceMs === undefined ? UNMEASURED : 1 + Math.max(0, Math.ceil(Math.log2(distanceMs / NEAR_MS)));
}

/** Hosts that can take a dial, indexed by distance and load. */
export class FreeHosts {
  readonly #bands: (LoadIndex<Host> | undefined)[] = [];
  readonly #bandOf = new Map<Host, LoadIndex<Host>>();

  static of(hosts: Iterable<Host>): FreeHosts {
    const free = new FreeHosts();
    for (const host of hosts) free.set(host);
    return free;
  }

  get size(): number {
    return this.#bandOf.size;
  }

  has(host: Host): boolean {
    return this.#bandOf.has(host);
  }

  set(host: Host): void {
    const band = (this.#bands[bandOf(host)] ??= new LoadIndex());
    if (this.#bandOf.get(host) !== band) this.delete(host);
    this.#bandOf.set(host, band);
    band.set(host, host.load);
  }

  delete(host: Host): void {
    this.#bandOf.get(host)?.delete(host);
    this.#bandOf.delete(host);
  }

  /**
   * The least loaded of the nearest band and the next. So a host that is up to twice as far as the nearest always
   * shares the load, and one that is over four times as far never does. One not yet measured counts as near.
   */
  best(allowed: Allowed): Host | undefined {
    let best: Host | undefined;
    const consider = (band: number): void => {
      const host = this.#bands[band]?.least(allowed);
      if (host && host.load < (best?.load ?? Infinity)) best = host;
    };
    let band = UNMEASURED + 1;
    while (!best && band < this.#bands.length) consider(band++);
    consider(band);
    consider(UNMEASURED);
    return best;
  }
}
