export type Release = () => void;

/** Counts one host's sockets and opens. Callers take a slot only when there is room, and otherwise wait in the dispatcher. */
export class Slots {
  readonly #max: number;
  readonly #changed: () => void;
  #taken = 0;

  constructor(max: number, changed: () => void) {
    this.#max = max;
    this.#changed = changed;
  }

  get taken(): number {
    return this.#taken;
  }

  get full(): boolean {
    return this.#taken >= this.#max;
  }

  /** Release it once. */
  take(): Release {
    this.#taken++;
    this.#changed();
    return this.#release;
  }

  readonly #release = (): void => {
    this.#taken--;
    this.#changed();
  };
}
