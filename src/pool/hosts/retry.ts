import { detached } from '../../core/context.js';
import type { TunnelError } from '../../core/errors.js';
import { AFTER_REFUSAL_MS, type BackoffPolicy, delayAfter } from '../../core/time/backoff.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';

/** Whether the host turned our credentials down, which it may count against us. */
export function isRefusedLogin(cause: TunnelError): boolean {
  return cause.reason === 'auth' && !cause.retryable;
}

/** The wait before a host's next attempt, which can be cut short. With `demand`, it lasts until the host is wanted. */
export class Retry {
  readonly #startedAt = performance.now();
  readonly #hurriedMs: number;
  readonly #demand: { readonly wanted: boolean } | undefined;
  #ms: number;
  #done: (() => void) | undefined;
  #cancelTimer: Cancel | undefined;

  constructor(
    failures: number,
    cause: TunnelError,
    backoff: BackoffPolicy,
    demand?: { readonly wanted: boolean },
  ) {
    this.#demand = demand;
    // On demand, a new call suggests that somebody has mended something, such as a pin.
    const refused = demand ? isRefusedLogin(cause) : !cause.retryable;
    this.#ms = demand && refused ? AFTER_REFUSAL_MS : delayAfter(failures, refused, backoff, Math.random());
    // Sooner attempts mend neither a refusal nor a failed probe. The jitter keeps hosts out of step.
    const outage = !refused && cause.reason !== 'unhealthy';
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

  /** The host has become wanted. */
  wake(): void {
    this.#arm();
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
    const isWanted = (): boolean => this.#demand?.wanted ?? true;
    this.#cancelTimer?.();
    if (!this.#done || !isWanted()) return;
    const done = (): void => {
      if (isWanted()) this.#done?.();
    };
    const leftMs = Math.ceil(Math.max(0, this.#startedAt + this.#ms - performance.now()));
    this.#cancelTimer = detached(() => afterWallTime(leftMs, done));
  }
}
