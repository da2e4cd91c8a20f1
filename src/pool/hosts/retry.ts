import { detached } from '../../core/context.js';
import type { TunnelError } from '../../core/errors.js';
import { type BackoffPolicy, delayAfter } from '../../core/time/backoff.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';

/** The wait before a host's next attempt, which can be cut short. */
export class Retry {
  readonly #startedAt = performance.now();
  readonly #hurriedMs: number;
  #ms: number;
  #done: (() => void) | undefined;
  #cancelTimer: Cancel | undefined;

  constructor(failures: number, cause: TunnelError, backoff: BackoffPolicy) {
    this.#ms = delayAfter(failures, !cause.retryable, backoff, Math.random());
    // Sooner attempts mend neither a refusal nor a failed probe. The jitter keeps hosts out of step.
    const outage = cause.retryable && cause.reason !== 'unhealthy';
    this.#hurriedMs = outage ? Math.round(backoff.awaitedMs * (1 - Math.random() / 10)) : Infinity;
  }

  /** From its start. */
  get ms(): number {
    return this.#ms;
  }

  /** A dial that has nowhere else to go waits for the host. */
  hurry(): void {
    this.#shorten(this.#hurriedMs);
  }

  skip(): void {
    this.#shorten(0);
  }

  elapsed(signal: AbortSignal): Promise<void> {
    return boundedWait({
      signal,
      start: (resolve) => {
        this.#done = resolve;
        this.#arm();
        return () => {
          this.#done = undefined;
          this.#cancelTimer?.();
        };
      },
    });
  }

  #shorten(ms: number): void {
    if (ms >= this.#ms) return;
    this.#ms = ms;
    this.#arm();
  }

  #arm(): void {
    const done = this.#done;
    if (!done) return;
    this.#cancelTimer?.();
    const leftMs = Math.ceil(Math.max(0, this.#startedAt + this.#ms - performance.now()));
    this.#cancelTimer = detached(() => afterWallTime(leftMs, done));
  }
}
