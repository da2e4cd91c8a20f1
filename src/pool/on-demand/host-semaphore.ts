import genericPool from 'generic-pool';
import { detached } from '../../core/context.js';
import type { Cancel } from '../../core/time/clock.js';
import type { Release } from '../host/host.js';

/**
 * The `maxHosts` places of an on-demand pool, and the line for them. generic-pool lends places and not tunnels,
 * because it takes a `create` that fails or hangs badly.
 */
export class HostSemaphore {
  readonly #pool: genericPool.Pool<object>;
  /** By order of arrival. */
  readonly #waiters = new Set<(release: Release) => void>();
  /** Places that have been asked for, and have not arrived. */
  #requests = 0;
  #held = 0;

  constructor(max: number) {
    const factory = { create: () => Promise.resolve({}), destroy: () => Promise.resolve() };
    this.#pool = genericPool.createPool(factory, { max });
  }

  /** How many of those who wait need somebody else to leave. */
  get shortage(): number {
    return Math.max(0, this.#held + this.#waiters.size - this.#pool.max);
  }

  /** Calls back later, in its turn. Release the place once. */
  wait(placed: (release: Release) => void): Cancel {
    this.#waiters.add(placed);
    // A request cannot be withdrawn. One whose waiter gave up serves the next, or they would pile up in a full pool.
    if (this.#requests < this.#waiters.size) {
      this.#requests++;
      void detached(() => this.#pool.acquire().then((place) => this.#lend(place)));
    }
    return () => this.#waiters.delete(placed);
  }

  #lend(place: object): void {
    this.#requests--;
    const giveBack = (): void => void this.#pool.release(place);
    const [first] = this.#waiters;
    if (!first) {
      giveBack();
      return;
    }
    this.#waiters.delete(first);
    this.#held++;
    first(() => {
      this.#held--;
      giveBack();
    });
  }
}
