import { type BackoffPolicy, delayAfter } from '../../core/time/backoff.js';

/** A host that has turned a further tunnel away probably allows no more, and may count each try against us. */
const AFTER_FAILURE = { initialMs: 60_000, maxMs: 900_000, factor: 2 };

/** So many tunnels in a row that did not last count as a failure. */
const MAX_EARLY_LOSSES = 3;
/** A host that drops the older connection for a newer one cuts sockets at each try. This wait doubles. */
const AFTER_DISPLACEMENT_MS = 3_600_000;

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
  /** Tunnels that are lost together, with no attempt in between, count once. */
  #lossCounted = false;
  #displacements = 0;
  #notBefore = 0;
  #noLoadBefore = 0;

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
    return Math.max(this.#notBefore, this.#noLoadBefore, oldest + RECENT_MS);
  }

  /** Any attempt has begun, extra or not. */
  started(): void {
    this.#lossCounted = false;
    this.#startedAt = [...this.#startedAt, performance.now()].slice(-this.#allowedRecently);
  }

  /** A wait that is long over is forgotten. */
  failed(): void {
    if (performance.now() > this.#notBefore + AFTER_FAILURE.maxMs) this.#failures = 0;
    this.#waitLong(++this.#failures);
  }

  /** One tunnel of several was lost. It comes back as a host does, unless none of them lasts. */
  lost(livedMs: number): void {
    if (this.#lossCounted) return;
    this.#lossCounted = true;
    this.#earlyLosses = livedMs < this.#backoff.resetAfterMs ? this.#earlyLosses + 1 : 1;
    if (this.#earlyLosses < MAX_EARLY_LOSSES) this.#wait(this.#earlyLosses, this.#backoff);
    else this.#waitLong(1 + this.#earlyLosses - MAX_EARLY_LOSSES);
  }

  /** The host hung up on a tunnel just as a newer one logged in. */
  displaced(): void {
    if (this.#lossCounted) return;
    this.#noLoadBefore = performance.now() + AFTER_DISPLACEMENT_MS * 2 ** this.#displacements++;
    this.lost(0);
  }

  /** What failed before an outage, or with other credentials, says nothing of the host's limits now. */
  forgive(): void {
    this.#failures = 0;
    // Losses that an extra tunnel may have caused end in an outage too.
    if (this.#earlyLosses < MAX_EARLY_LOSSES) this.#notBefore = 0;
  }

  #waitLong(failures: number): void {
    this.#wait(failures, { ...this.#backoff, ...AFTER_FAILURE, jitter: 0.2 });
  }

  #wait(failures: number, policy: BackoffPolicy): void {
    const waitMs = delayAfter(failures, false, policy, Math.random());
    this.#notBefore = Math.max(this.#notBefore, performance.now() + waitMs);
  }
}
