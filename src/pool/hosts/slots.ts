import genericPool from 'generic-pool';

export type Release = () => void;

/**
 * One host's socket slots. Making a slot cannot fail or hang, which generic-pool takes badly. Its own queue
 * cannot be left, so callers take a slot only when there is room, and otherwise wait in the dispatcher.
 */
export class Slots {
  readonly #pool: genericPool.Pool<object>;
  readonly #changed: () => void;
  /** Released, but not yet back in the pool, which lends and takes back by promises. */
  #returning = 0;

  constructor(max: number, changed: () => void) {
    const factory = { create: () => Promise.resolve({}), destroy: () => Promise.resolve() };
    this.#pool = genericPool.createPool(factory, { max });
    this.#changed = changed;
  }

  get taken(): number {
    return this.#pool.borrowed + this.#pool.pending - this.#returning;
  }

  get full(): boolean {
    return this.taken >= this.#pool.max;
  }

  /** The slot counts as taken from now on. Release it once. */
  take(): Release {
    const slot = this.#pool.acquire();
    this.#changed();
    return () => {
      this.#returning++;
      this.#changed();
      void slot.then((lent) => {
        this.#returning--;
        void this.#pool.release(lent);
      });
    };
  }
}
