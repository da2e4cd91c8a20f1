import { RecentBytes } from '../../core/time/recent-bytes.js';
import { type Liveness, NEAR_MS } from '../liveness.js';

/** Traffic is bulk if this much of it is on its way at any moment. Less hardly delays other sockets, on any link. */
const IN_FLIGHT_BYTES = 128 * 1024;
/** It must also go on for this long, so that one large answer is not bulk. */
const LASTS = { ms: 100, roundTrips: 3 };
/** The rate is taken over this long. */
const SPAN_MS = 500;
/** A longer round trip is more likely a pause, and must not make a trickle count. */
const MAX_DELAY_MS = 1000;
const STEP_BYTES = 32 * 1024;
const REPORT_GAP_MS = 50;
/** A socket that has moved this much on a busy tunnel was one of those that made it so. */
const TRANSFER_BYTES = 512 * 1024;
/** An open, a request and TCP's slow start take about this many round trips before a transfer shows as one. */
const RAMP_ROUND_TRIPS = 12;

export interface BulkEvents {
  /** It is called again and again while the traffic is bulk. */
  bulk(): void;
  /** A socket that carried bulk traffic has ended. */
  transferEnded(): void;
}

/** Tells bulk traffic on a tunnel from light traffic, in either direction. */
export class BulkMeter {
  readonly #liveness: Pick<Liveness, 'delayMs' | 'baseRttMs'>;
  readonly #events: BulkEvents;
  readonly #recent = new RecentBytes(SPAN_MS);
  #uncountedBytes = 0;
  /** Since when enough has been in flight, and whether bytes have kept coming for long enough since. */
  #heavySince: number | undefined;
  #lasting = false;
  #reportedAt = -Infinity;
  #expectedUntil = 0;

  constructor(liveness: Pick<Liveness, 'delayMs' | 'baseRttMs'>, events: BulkEvents) {
    this.#liveness = liveness;
    this.#events = events;
  }

  get bulk(): boolean {
    return performance.now() < this.#expectedUntil || this.#measuredBulk;
  }

  /** A socket is opening that will probably carry a transfer. The traffic counts as bulk until that can show. */
  expect(): void {
    this.#expectedUntil = performance.now() + RAMP_ROUND_TRIPS * Math.max(NEAR_MS, this.#liveness.baseRttMs);
  }

  /** A socket has ended, having moved this many bytes. */
  ended(bytes: number): void {
    if (bytes >= TRANSFER_BYTES && this.#measuredBulk) this.#events.transferEnded();
  }

  add(bytes: number): void {
    this.#uncountedBytes += bytes;
    if (this.#uncountedBytes < STEP_BYTES) return;
    const now = performance.now();
    this.#heavySince = this.#heavy ? (this.#heavySince ?? now) : undefined;
    this.#lasting =
      now - (this.#heavySince ?? now) >= Math.max(LASTS.ms, LASTS.roundTrips * this.#liveness.baseRttMs);
    this.#recent.add(this.#uncountedBytes);
    this.#uncountedBytes = 0;
    if (!this.#lasting || now - this.#reportedAt < REPORT_GAP_MS) return;
    this.#reportedAt = now;
    this.#events.bulk();
  }

  get #measuredBulk(): boolean {
    return this.#lasting && this.#heavy;
  }

  get #heavy(): boolean {
    const delayMs = Math.min(MAX_DELAY_MS, Math.max(NEAR_MS, this.#liveness.delayMs));
    return (this.#recent.add(0) / SPAN_MS) * delayMs >= IN_FLIGHT_BYTES;
  }
}
