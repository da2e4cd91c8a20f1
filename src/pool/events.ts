import { runCallback } from '../core/callback.js';
import { checkFunction, configError } from '../core/check.js';
import type { PoolEvents } from './types.js';

interface Subscription {
  listener: (event: unknown) => unknown;
  once: boolean;
}

/** A pool's events. They come after the call that caused them, and a listener that throws harms no other. */
export class Events {
  readonly #subscriptions = new Map<unknown, Subscription[]>([
    ['state', []],
    ['attempt', []],
    ['dial', []],
    ['listener', []],
  ]);

  add(name: unknown, listener: unknown, once: boolean): void {
    const subscription = { listener: checkFunction('listener', listener), once };
    this.#subscriptions.set(name, [...this.#of(name), subscription]);
  }

  remove(name: unknown, listener: unknown): void {
    const subscription = this.#of(name).findLast((each) => each.listener === listener);
    this.#drop(name, subscription);
  }

  hasListener(name: keyof PoolEvents): boolean {
    return this.#of(name).length > 0;
  }

  emit<Name extends keyof PoolEvents>(name: Name, event: PoolEvents[Name]): void {
    queueMicrotask(() => {
      for (const subscription of this.#of(name)) {
        if (subscription.once) this.#drop(name, subscription);
        runCallback(`a listener for "${name}"`, () => subscription.listener(event));
      }
    });
  }

  #drop(name: unknown, subscription: Subscription | undefined): void {
    const rest = this.#of(name).filter((each) => each !== subscription);
    this.#subscriptions.set(name, rest);
  }

  #of(name: unknown): Subscription[] {
    const subscriptions = this.#subscriptions.get(name);
    if (!subscriptions)
      throw configError(`a pool has no event "${String(name)}". It has state, attempt, dial and listener`);
    return subscriptions;
  }
}

/** The caller's side of a pool's events. */
export class PoolEmitter {
  readonly #events: Events;

  constructor(events: Events) {
    this.#events = events;
  }

  on<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.add(name, listener, false);
    return this;
  }

  once<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.add(name, listener, true);
    return this;
  }

  off<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.remove(name, listener);
    return this;
  }
}
