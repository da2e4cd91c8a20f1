import type { EventEmitter } from 'node:events';
import { runCallback } from '../core/callback.js';
import type { PoolEvents } from './types.js';

/** The pool's side of its events. They come after the call that caused them, and a listener that throws harms no other. */
export class Events {
  readonly #pool: EventEmitter;

  constructor(pool: EventEmitter) {
    // Every remote listener and every waiting caller may have one.
    this.#pool = pool.setMaxListeners(0);
  }

  hasListener(name: keyof PoolEvents): boolean {
    return this.#pool.listenerCount(name) > 0;
  }

  emit<Name extends keyof PoolEvents>(name: Name, event: PoolEvents[Name]): void {
    queueMicrotask(() => {
      for (const listener of this.#pool.rawListeners(name))
        runCallback(`a listener for "${name}"`, () => listener.call(this.#pool, event));
    });
  }
}
