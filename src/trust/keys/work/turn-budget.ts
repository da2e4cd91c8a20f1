// Not the global, which a caller's tests may fake: a turn that never ended would stall every later key.
import { setImmediate } from 'node:timers';
import { detached } from '../../../core/context.js';
import { Queue } from '../../../core/queue.js';

const MS_PER_TURN = 10;

/** Spreads small pieces of work, which add up when there are many, over turns of the event loop. */
export class TurnBudget {
  readonly #queue = new Queue<() => void>();
  #spentMs = 0;
  #pieces = 0;

  /** Whether this turn has time left, or has so far seen fewer pieces than `atLeast`. */
  hasRoom(atLeast = 0): boolean {
    return this.#spentMs < MS_PER_TURN || this.#pieces < atLeast;
  }

  /** Runs the work now, and counts it against this turn. */
  spend<T>(work: () => T): T {
    if (this.#pieces++ === 0) detached(() => setImmediate(() => this.#nextTurn()));
    const startedAt = performance.now();
    try {
      return work();
    } finally {
      this.#spentMs += performance.now() - startedAt;
    }
  }

  /** Runs the work in the first turn that has room, unless the signal has aborted by then. */
  run<T>(work: () => T, signal?: AbortSignal): Promise<T> {
    return new Promise((resolve, reject) => {
      const piece = (): void => {
        try {
          signal?.throwIfAborted();
          resolve(this.spend(work));
        } catch (thrown) {
          reject(thrown);
        }
      };
      if (this.hasRoom()) piece();
      else this.#queue.push(piece);
    });
  }

  #nextTurn(): void {
    this.#spentMs = this.#pieces = 0;
    while (this.#queue.length > 0 && this.hasRoom()) this.#queue.shift()?.();
  }
}
