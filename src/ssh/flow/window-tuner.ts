import { performance as eventLoop } from 'node:perf_hooks';
import type { Liveness } from '../liveness.js';
import type { SendScheduler } from './send-scheduler.js';
import { FLOOR_BYTES, windowCeiling } from './window-policy.js';
import type { ReceiveWindow } from './receive-window.js';

/** Less than this between two samples is not worth a ping. A window at its floor must still get its samples. */
const BULK_BYTES = FLOOR_BYTES;
/** On a short link, a ping for every round trip would cost more than its samples are worth. */
const MIN_SAMPLE_GAP_MS = 40;

/** While downloads run, keeps a ping in flight, and tunes each window by what it received meanwhile. */
export class WindowTuner {
  readonly #liveness: Liveness;
  readonly #scheduler: SendScheduler;
  readonly #ceilingBytes: number;
  /** The time so far in which this process was too busy to read. */
  readonly #busyMs: () => number;
  #sample: Map<ReceiveWindow, number> | undefined;
  #bytesSinceSample = 0;
  /** Delay above the base that is not of our making: a longer route, or somebody else's queue. */
  #foreignMs = 0;
  #samplesAtFloor = 0;
  #last = { startedAt: 0, rttMs: 0, sentBytes: 0 };

  constructor(
    liveness: Liveness,
    scheduler: SendScheduler,
    serverVersion: string,
    busyMs = (): number => eventLoop.eventLoopUtilization().active,
  ) {
    this.#busyMs = busyMs;
    this.#ceilingBytes = windowCeiling(serverVersion);
    this.#liveness = liveness;
    this.#scheduler = scheduler;
  }

  received(window: ReceiveWindow, bytes: number): void {
    this.#liveness.trafficBytes += bytes;
    this.#bytesSinceSample += bytes;
    if (this.#sample) this.#sample.set(window, (this.#sample.get(window) ?? 0) + bytes);
    else if (this.#bytesSinceSample >= BULK_BYTES) this.#startSample();
  }

  /** Delay that stays when every window is at its floor would otherwise hold them there for good. */
  #baseFor(rttMs: number, sample: Map<ReceiveWindow, number>): number {
    const { baseRttMs } = this.#liveness;
    const atFloor = [...sample].every(([window, bytes]) => Math.min(window.sizeBytes, bytes) <= FLOOR_BYTES);
    this.#samplesAtFloor = atFloor ? this.#samplesAtFloor + 1 : 0;
    if (this.#samplesAtFloor >= 4) this.#foreignMs = Math.min(rttMs, this.#last.rttMs) - baseRttMs;
    this.#foreignMs = Math.max(0, Math.min(this.#foreignMs, rttMs - baseRttMs));
    return baseRttMs + this.#foreignMs;
  }

  #startSample(): void {
    const startedAt = performance.now();
    if (startedAt - this.#last.startedAt < MIN_SAMPLE_GAP_MS) return;
    this.#bytesSinceSample = 0;
    const sample = (this.#sample = new Map<ReceiveWindow, number>());
    const busyBeforeMs = this.#busyMs();
    this.#liveness.ping((rttMs) => {
      const { sentBytes } = this.#scheduler;
      const baseRttMs = this.#baseFor(rttMs, sample);
      const uploading = sentBytes - this.#last.sentBytes >= BULK_BYTES / 4;
      // Merely reading a slow link's small packets keeps the loop busy for a part of each round trip.
      const lagging = this.#busyMs() - busyBeforeMs > Math.max((rttMs - baseRttMs) / 2, rttMs / 4);
      const link = { rttMs, previousRttMs: this.#last.rttMs, baseRttMs, uploading, lagging };
      this.#last = { startedAt, rttMs, sentBytes };
      this.#sample = undefined;
      for (const [window, receivedBytes] of sample)
        window.tune({ ...link, receivedBytes }, this.#ceilingBytes);
    });
  }
}
