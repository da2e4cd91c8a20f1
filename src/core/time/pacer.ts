import { Queue } from '../queue.js';

const WORK_MS_PER_TURN = 5;
const STARTS_PER_TURN = 8;

/**
 * Spreads the work of many attempts over turns of the event loop. It rations our own CPU only: nothing is
 * held here while a peer is awaited.
 */
export class Pacer {
  readonly #steps = new Queue<() => void>();
  readonly #starts = new Queue<() => void>();
  #turnStartedAt: number | undefined;

  /** Runs a step of an attempt that is under way: now if this turn has time left, and always in order. */
  step(work: () => void): void {
    if (this.#hasTime() && this.#steps.length === 0) work();
    else this.#steps.push(work);
  }

  /** Resolves when a new attempt may begin. Those under way come first, so that their deadlines are fair. */
  start(): Promise<void> {
    return new Promise((resolve) => {
      this.#starts.push(resolve);
      this.#hasTime();
    });
  }

  #hasTime(): boolean {
    if (this.#turnStartedAt === undefined) {
      this.#turnStartedAt = performance.now();
      setImmediate(() => this.#nextTurn());
    }
    return performance.now() - this.#turnStartedAt < WORK_MS_PER_TURN;
  }

  #nextTurn(): void {
    this.#turnStartedAt = undefined;
    while (this.#steps.length > 0) {
      this.#hasTime();
      this.#steps.shift()?.();
      if (!this.#hasTime()) return;
    }
    for (let count = 0; count < STARTS_PER_TURN; count++) this.#starts.shift()?.();
    if (this.#starts.length > 0) this.#hasTime();
  }
}
