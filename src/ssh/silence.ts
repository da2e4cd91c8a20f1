import { afterWallTime, type Cancel } from '../core/time/clock.js';
import type { Liveness } from './liveness.js';

interface Expected {
  since: number;
  abandoned: boolean;
}

export interface Expectation {
  met(): void;
  /** Nobody waits for the answer any more. It still has its part in one test. */
  abandon(): void;
}

/**
 * Tells a silent tunnel from a slow target. When an answer is `hedgeMs` late it pings, and if no byte comes for as
 * long again, the tunnel is silent. It does nothing until `start`.
 */
export class SilenceDetector {
  silent = false;
  readonly #liveness: Liveness;
  readonly #changed: () => void;
  /** Oldest first. */
  readonly #expected = new Set<Expected>();
  #hedgeMs: number | undefined;
  #cancelTest: Cancel | undefined;

  constructor(liveness: Liveness, changed: () => void) {
    this.#liveness = liveness;
    this.#changed = changed;
  }

  start(hedgeMs: number): void {
    this.#hedgeMs = hedgeMs;
  }

  stop(): void {
    this.#hedgeMs = undefined;
    this.#cancelTest?.();
    this.#expected.clear();
  }

  expect(): Expectation {
    const expected = { since: performance.now(), abandoned: false };
    this.#expected.add(expected);
    if (!this.#cancelTest) this.#awaitLateAnswer();
    return {
      met: () => void this.#expected.delete(expected),
      abandon: () => void (expected.abandoned = true),
    };
  }

  #awaitLateAnswer(): void {
    this.#cancelTest = undefined;
    const [oldest] = this.#expected;
    if (this.#hedgeMs === undefined || !oldest) return;
    const hedgeMs = Math.max(this.#hedgeMs, 3 * this.#liveness.baseRttMs);
    const leftMs = oldest.since + hedgeMs - performance.now();
    const again = (): void => this.#awaitLateAnswer();
    if (leftMs > 0) {
      this.#cancelTest = afterWallTime(Math.ceil(leftMs), again);
      return;
    }
    for (const expected of this.#expected) if (expected.abandoned) this.#expected.delete(expected);
    this.#cancelTest = this.#liveness.challenge(
      hedgeMs,
      () => this.#setSilent(true),
      () => {
        this.#cancelTest = afterWallTime(hedgeMs, again);
        this.#setSilent(false);
      },
    );
  }

  #setSilent(silent: boolean): void {
    if (this.silent === silent) return;
    this.silent = silent;
    this.#changed();
  }
}
