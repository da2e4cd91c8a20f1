/** Finds a value again for as long as something else holds it, or it is among the last few used. */
export class WeakCache<Value extends object> {
  readonly #known = new Map<string, WeakRef<Value>>();
  readonly #recent = new Set<Value>();
  readonly #recentLimit: number;
  readonly #collected = new FinalizationRegistry<string>((key) => {
    if (!this.find(key)) this.#known.delete(key);
  });

  constructor(recentLimit: number) {
    this.#recentLimit = recentLimit;
  }

  find(key: string): Value | undefined {
    return this.#known.get(key)?.deref();
  }

  get(key: string, make: () => Value): Value {
    let value = this.find(key);
    if (!value) {
      value = make();
      this.#known.set(key, new WeakRef(value));
      this.#collected.register(value, key);
    }
    this.#recent.delete(value);
    this.#recent.add(value);
    dropOldest(this.#recent, this.#recentLimit);
    return value;
  }
}

export function dropOldest<Key>(items: Map<Key, unknown> | Set<Key>, limit: number): void {
  for (const key of items.keys()) {
    if (items.size <= limit) return;
    items.delete(key);
  }
}
