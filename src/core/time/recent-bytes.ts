/** About how many bytes passed in the last `spanMs`. Older ones fade. */
export class RecentBytes {
  readonly #spanMs: number;
  #bytes = 0;
  #at = 0;

  constructor(spanMs: number) {
    this.#spanMs = spanMs;
  }

  /** Returns the new count. */
  add(bytes: number): number {
    const now = performance.now();
    this.#bytes = bytes + this.#bytes * Math.exp((this.#at - now) / this.#spanMs);
    this.#at = now;
    return this.#bytes;
  }
}
