import { boundedWait, type Wait } from '../core/time/deadline.js';

/** Lets `ready` and the listeners wait for a pool's hosts to be in some state. */
export class StateWaiters {
  readonly #checks = new Set<() => void>();
  #due = false;

  /** The checks run once the change is complete, and once for many changes. */
  notify(): void {
    if (this.#due || this.#checks.size === 0) return;
    this.#due = true;
    queueMicrotask(() => {
      this.#due = false;
      for (const check of this.#checks) check();
    });
  }

  /** Resolves with the first value that `look` gives, and rejects if it throws. */
  until<T>(limits: Omit<Wait<T>, 'start'>, look: () => T | undefined): Promise<T> {
    return boundedWait({
      ...limits,
      start: (resolve, reject) => {
        const check = (): void => {
          try {
            const found = look();
            if (found !== undefined) resolve(found);
          } catch (error) {
            reject(error as Error);
          }
        };
        this.#checks.add(check);
        check();
        return () => this.#checks.delete(check);
      },
    });
  }
}
