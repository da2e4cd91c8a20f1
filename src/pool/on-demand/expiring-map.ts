import { backgroundTimer, type Cancel } from '../../core/time/clock.js';

/** Entries that all last equally long. They share one timer, and an empty map has none. */
export class ExpiringMap<Key, Value> {
  readonly #ms: number;
  readonly #expired: ((key: Key) => void) | undefined;
  /** Oldest first. */
  readonly #entries = new Map<Key, { value: Value; dueAt: number }>();
  #cancelTimer: Cancel | undefined;

  constructor(ms: number, expired?: (key: Key) => void) {
    this.#ms = ms;
    this.#expired = expired;
  }

  get oldest(): Key | undefined {
    const [key] = this.keys();
    return key;
  }

  keys(): Iterable<Key> {
    return this.#entries.keys();
  }

  get(key: Key): Value | undefined {
    const entry = this.#entries.get(key);
    return entry && performance.now() < entry.dueAt ? entry.value : undefined;
  }

  set(key: Key, value: Value): void {
    this.#entries.delete(key);
    this.#entries.set(key, { value, dueAt: performance.now() + this.#ms });
    if (!this.#cancelTimer) this.#arm(this.#ms);
  }

  delete(key: Key): void {
    if (this.#entries.delete(key) && this.#entries.size === 0) this.clear();
  }

  deleteWhere(matches: (value: Value) => boolean): void {
    for (const [key, { value }] of this.#entries) if (matches(value)) this.delete(key);
  }

  clear(): void {
    this.#entries.clear();
    this.#cancelTimer?.();
    this.#cancelTimer = undefined;
  }

  #arm(ms: number): void {
    this.#cancelTimer?.();
    this.#cancelTimer = backgroundTimer(ms, () => this.#expire());
  }

  #expire(): void {
    for (const [key, { dueAt }] of this.#entries) {
      const leftMs = dueAt - performance.now();
      if (leftMs > 0) {
        this.#arm(leftMs);
        return;
      }
      this.delete(key);
      this.#expired?.(key);
    }
  }
}
