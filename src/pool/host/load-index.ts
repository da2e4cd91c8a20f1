interface Place {
  load: number;
  index: number;
}

/** Finds an item with the least load at a cost that does not grow with their number. */
export class LoadIndex<T> {
  /** The items of each load. */
  readonly #buckets: (T[] | undefined)[] = [];
  readonly #places = new Map<T, Place>();
  /** No item has a lower load. */
  #lowest = 0;
  #turn = 0;

  set(item: T, load: number): void {
    const place = this.#places.get(item);
    if (place?.load === load) return;
    // Each dial moves its host twice. Deleting and adding one key again and again takes longer, the larger the Map.
    if (place) this.#vacate(item, place);
    const bucket = (this.#buckets[load] ??= []);
    this.#places.set(item, { load, index: bucket.push(item) - 1 });
    this.#lowest = this.#places.size === 1 ? load : Math.min(this.#lowest, load);
  }

  delete(item: T): void {
    const place = this.#places.get(item);
    if (!place) return;
    this.#places.delete(item);
    this.#vacate(item, place);
  }

  /** Among equals it varies its choice, so that short dials spread too. */
  least(allowed: (item: T) => boolean): T | undefined {
    let unseen = this.#places.size;
    for (let load = this.#lowest; unseen > 0; load++) {
      const bucket = this.#buckets[load];
      if (!bucket) continue;
      if (unseen === this.#places.size) this.#lowest = load;
      // The golden ratio's steps cover any length evenly, however the bucket is reordered in between.
      const first = Math.floor(((this.#turn++ * 0.618033988749895) % 1) * bucket.length);
      for (let step = 0; step < bucket.length; step++) {
        const item = bucket[(first + step) % bucket.length];
        if (item !== undefined && allowed(item)) return item;
      }
      unseen -= bucket.length;
    }
    return undefined;
  }

  #vacate(item: T, place: Place): void {
    const bucket = this.#buckets[place.load] ?? [];
    const last = bucket.pop();
    if (bucket.length === 0) this.#buckets[place.load] = undefined;
    if (last === undefined || last === item) return;
    bucket[place.index] = last;
    this.#places.set(last, place);
  }
}
