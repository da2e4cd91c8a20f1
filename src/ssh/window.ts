import type { Liveness } from './liveness.js';
import type { Sender } from './sender.js';
import type { Shared } from './shared.js';
import {
  FLOOR_BYTES,
  INITIAL_WINDOW_BYTES,
  nextWindow,
  type Sample,
  windowCeiling,
} from './window-policy.js';

const MAX_STEP_BYTES = 256 * 1024;
/** A grown window is refilled at most this much faster than one window a round trip, bar one burst. */
const PACE = 1.25;
const BURST_BYTES = 1024 * 1024;
/** Less than this between two samples is no bulk download, and is not worth a ping. */
const BULK_BYTES = 256 * 1024;
const MIN_SAMPLE_GAP_MS = 10;
const WARY_SAMPLES = 8;

/** How many bytes the host may send on one channel before its reader takes some. */
export class ReceiveWindow {
  readonly #grant: (bytes: number) => void;
  readonly #budget: Shared['windows'];
  /** What we aim at, and what we have reached on the way there. */
  #goalBytes: number;
  #sizeBytes: number;
  /** Granted, and not yet received. */
  #creditBytes = INITIAL_WINDOW_BYTES;
  #unreadBytes = 0;
  #borrowedBytes = 0;
  #baseRttMs = 0;
  #waryFor = 0;
  /** When all grants so far would have been made, at an even pace. */
  #pacedUntil = 0;
  #paceTimer: NodeJS.Timeout | undefined;

  constructor(grant: (bytes: number) => void, budget: Shared['windows']) {
    this.#grant = grant;
    this.#budget = budget;
    this.#goalBytes = this.#sizeBytes = Math.min(INITIAL_WINDOW_BYTES, budget.maxBytes);
  }

  /** False if the host sent more than it was granted. */
  received(bytes: number): boolean {
    this.#creditBytes -= bytes;
    this.#unreadBytes += bytes;
    return this.#creditBytes >= 0;
  }

  consumed(bytes: number): void {
    this.#unreadBytes -= bytes;
    // Growth keeps step with the data. sshd reads ahead by all that it is granted, and chokes on a leap.
    const affordableBytes = INITIAL_WINDOW_BYTES + this.#borrowedBytes + this.#budget.spareBytes;
    this.#sizeBytes = Math.min(this.#goalBytes, this.#sizeBytes + bytes, affordableBytes);

    if (!this.#paceTimer) this.#refill();
    // Credit cannot be taken back, so a window that shrinks repays only as its bytes are read.
    this.#borrow(Math.max(this.#sizeBytes, this.#creditBytes + this.#unreadBytes) - INITIAL_WINDOW_BYTES);
  }

  tune(sample: Omit<Sample, 'windowBytes' | 'unreadBytes' | 'shrankLately'>, ceilingBytes: number): void {
    this.#baseRttMs = sample.baseRttMs;
    const own = {
      windowBytes: this.#sizeBytes,
      unreadBytes: this.#unreadBytes,
      shrankLately: this.#waryFor-- > 0,
    };
    this.#goalBytes = nextWindow({ ...sample, ...own }, Math.min(ceilingBytes, this.#budget.maxBytes));
    if (this.#goalBytes < this.#sizeBytes) this.#waryFor = WARY_SAMPLES;
  }

  /** Returns its part of the budget. Nothing may be consumed afterwards. */
  release(): void {
    clearTimeout(this.#paceTimer);
    this.#borrow(0);
  }

  #refill(): void {
    const freeBytes = this.#sizeBytes - this.#creditBytes - this.#unreadBytes;
    if (freeBytes < Math.min(MAX_STEP_BYTES, this.#sizeBytes / 8)) return;
    const bytes = this.#sizeBytes > INITIAL_WINDOW_BYTES ? this.#pace(freeBytes) : freeBytes;
    if (bytes === 0) return;
    this.#creditBytes += bytes;
    this.#grant(bytes);
  }

  /** After any hiccup, megabytes are read at once. Granting them at once would hand sshd more than it can send. */
  #pace(wantedBytes: number): number {
    const now = performance.now();
    const msPerByte = this.#baseRttMs / (PACE * this.#sizeBytes);
    this.#pacedUntil = Math.max(this.#pacedUntil, now - BURST_BYTES * msPerByte);
    const allowedBytes = msPerByte > 0 ? Math.floor((now - this.#pacedUntil) / msPerByte) : wantedBytes;
    const bytes = allowedBytes < MAX_STEP_BYTES ? 0 : Math.min(wantedBytes, allowedBytes);
    this.#pacedUntil += bytes * msPerByte;
    if (bytes < wantedBytes) {
      this.#paceTimer = setTimeout(
        () => {
          this.#paceTimer = undefined;
          this.#refill();
        },
        Math.max(1, MAX_STEP_BYTES * msPerByte - (now - this.#pacedUntil)),
      );
    }
    return bytes;
  }

  #borrow(bytes: number): void {
    const borrowedBytes = Math.max(0, bytes);
    this.#budget.spareBytes -= borrowedBytes - this.#borrowedBytes;
    this.#borrowedBytes = borrowedBytes;
  }
}

/** While downloads run, keeps a ping in flight, and tunes each window by what it received meanwhile. */
export class WindowTuner {
  readonly #liveness: Liveness;
  readonly #sender: Sender;
  readonly #ceilingBytes: number;
  #sample: Map<ReceiveWindow, number> | undefined;
  #bytesSinceSample = 0;
  /** Delay above the base that is not of our making: a longer route, or somebody else's queue. */
  #foreignMs = 0;
  #samplesAtFloor = 0;
  #last = { startedAt: 0, rttMs: 0, sentBytes: 0 };

  constructor(liveness: Liveness, sender: Sender, serverVersion: string) {
    this.#ceilingBytes = windowCeiling(serverVersion);
    this.#liveness = liveness;
    this.#sender = sender;
  }

  received(window: ReceiveWindow, bytes: number): void {
    this.#liveness.trafficBytes += bytes;
    this.#bytesSinceSample += bytes;
    if (this.#sample) this.#sample.set(window, (this.#sample.get(window) ?? 0) + bytes);
    else if (this.#bytesSinceSample >= BULK_BYTES) this.#startSample();
  }

  /** Delay that stays when we have almost nothing in flight would otherwise hold the windows down for good. */
  #baseFor(rttMs: number, sample: Map<ReceiveWindow, number>): number {
    const { baseRttMs } = this.#liveness;
    const receivedBytes = [...sample.values()].reduce((sum, bytes) => sum + bytes, 0);
    this.#samplesAtFloor = receivedBytes <= 1.5 * FLOOR_BYTES ? this.#samplesAtFloor + 1 : 0;
    if (this.#samplesAtFloor >= 4) this.#foreignMs = Math.min(rttMs, this.#last.rttMs) - baseRttMs;
    this.#foreignMs = Math.max(0, Math.min(this.#foreignMs, rttMs - baseRttMs));
    return baseRttMs + this.#foreignMs;
  }

  #startSample(): void {
    const startedAt = performance.now();
    if (startedAt - this.#last.startedAt < MIN_SAMPLE_GAP_MS) return;
    this.#bytesSinceSample = 0;
    const sample = (this.#sample = new Map<ReceiveWindow, number>());
    this.#liveness.ping((rttMs) => {
      const { sentBytes } = this.#sender;
      const link = {
        rttMs,
        previousRttMs: this.#last.rttMs,
        baseRttMs: this.#baseFor(rttMs, sample),
        uploading: sentBytes - this.#last.sentBytes >= BULK_BYTES / 4,
      };
      this.#last = { startedAt, rttMs, sentBytes };
      this.#sample = undefined;
      for (const [window, receivedBytes] of sample)
        window.tune({ ...link, receivedBytes }, this.#ceilingBytes);
    });
  }
}
