import { RecentBytes } from '../../core/time/recent-bytes.js';
import { type Liveness, NEAR_MS } from '../liveness.js';

/** Traffic is bulk if this much of it is on its way at any moment. Less hardly delays other sockets, on any link. */
const IN_FLIGHT_BYTES = 128 * 1024;
/** The rate is taken over this long, so that one large answer is not bulk. */
const SPAN_MS = 500;
/** A longer round trip is more likely a pause, and must not make a trickle count. */
const MAX_DELAY_MS = 1000;
const STEP_BYTES = 32 * 1024;
const REPORT_GAP_MS = 50;

/** Tells bulk traffic on a tunnel from light traffic, in either direction. */
export class BulkMeter {
  readonly #liveness: Pick<Liveness, 'delayMs'>;
  readonly #onBulk: () => void;
  readonly #recent = new RecentBytes(SPAN_MS);
  #uncountedBytes = 0;
  #reportedAt = -Infinity;

  /** `onBulk` is called again and again while the traffic is bulk. */
  constructor(liveness: Pick<Liveness, 'delayMs'>, onBulk: () => void) {
    this.#liveness = liveness;
    this.#onBulk = onBulk;
  }

  get bulk(): boolean {
    const delayMs = Math.min(MAX_DELAY_MS, Math.max(NEAR_MS, this.#liveness.delayMs));
    return (this.#recent.add(0) / SPAN_MS) * delayMs >= IN_FLIGHT_BYTES;
  }

  add(bytes: number): void {
    this.#uncountedBytes += bytes;
    if (this.#uncountedBytes < STEP_BYTES) return;
    this.#recent.add(this.#uncountedBytes);
    this.#uncountedBytes = 0;
    const now = performance.now();
    if (now - this.#reportedAt < REPORT_GAP_MS || !this.bulk) return;
    this.#reportedAt = now;
    this.#onBulk();
  }
}
