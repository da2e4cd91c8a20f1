import { type BackoffPolicy, delayAfter } from '../../core/time/backoff.js';

/** A host that has turned a further tunnel away probably allows no more, and may count each try against us. */
const AFTER_FAILURE = { initialMs: 60_000, maxMs: 900_000, factor: 2 };

/** `ufw limit` bans the sixth connection in 30 s. Load leaves the fifth for a reconnect. */
const RECENT_MS = 30_000;
const RECENT_ATTEMPTS = 4;

/** When a host that has a working tunnel may be asked for another. Times are those of `performance.now()`. */
export class ExtraAttempts {
  readonly #backoff: BackoffPolicy;
  readonly #allowedRecently: number;
  /** When the latest attempts of any kind began, oldest first. */
  #startedAt: number[] = [];
  #failures = 0;
  #earlyLosses = 0;
  #notBefore = 0;

  constructor(backoff: BackoffPolicy, maxTunnels: number) {
    this.#backoff = backoff;
    this.#allowedRecently = Math.max(RECENT_ATTEMPTS, maxTunnels);
  }

  /** For a tunnel that `tunnels.min` asks for. */
  get dueAt(): number {
    return this.#notBefore;
  }

  /** For one that only the load asks for. */
  get dueForLoadAt(): number {
    const oldest = this.#startedAt.at(-this.#allowedRecently) ?? -Infinity;
    return Math.max(this.#notBefore, oldest + RECENT_MS);
  }

  /** Any attempt has begun, extra or not. */
  started(): void {
    this.#startedAt = [...this.#startedAt, performance.now()].slice(-this.#allowedRecently);
  }

  succeeded(): void {
    this.#failures = 0;
  }

  failed(): void {
    this.#wait(++this.#failures, { ...this.#backoff, ...AFTER_FAILURE, jitter: 0.2 });
  }

  /** One tunnel of several was lost. It comes back as a host does, so one that never lasts is not tried in a loop. */
  lost(livedMs: number): void {
    this.#earlyLosses = livedMs < this.#backoff.resetAfterMs ? this.#earlyLosses + 1 : 1;
    this.#wait(this.#earlyLosses, this.#backoff);
  }

  /** What failed before an outage, or with other credentials, says nothing of the host's limits now. */
  forgive(): void {
    this.#failures = this.#earlyLosses = this.#notBefore = 0;
  }

  #wait(failures: number, policy: BackoffPolicy): void {
    const waitMs = delayAfter(failures, false, policy, Math.random());
    this.#notBefore = Math.max(this.#notBefore, performance.now() + waitMs);
  }
}
