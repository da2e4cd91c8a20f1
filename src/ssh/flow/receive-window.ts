import type { PoolResources } from '../resources.js';
import { INITIAL_WINDOW_BYTES, nextWindow, type Sample } from './window-policy.js';

const MAX_STEP_BYTES = 256 * 1024;
/** A grown window is refilled at most this much faster than one window a round trip, bar one burst. */
const PACE = 1.25;
const BURST_BYTES = 1024 * 1024;
/** For how many samples a window that had to shrink grows in small steps. */
const WARY_SAMPLES = 8;

/** How many bytes the host may send on one channel before its reader takes some. */
export class ReceiveWindow {
  readonly #grant: (bytes: number) => void;
  readonly #budget: PoolResources['windows'];
  /** What we aim at, and what we have reached on the way there. */
  #goalBytes: number;
  #sizeBytes: number;
  /** Granted, and not yet received. */
  #creditBytes = INITIAL_WINDOW_BYTES;
  #unreadBytes = 0;
  #borrowedBytes = 0;
  #baseRttMs = 0;
  #waryFor = 0;
  #released = false;
  /** When all grants so far would have been made, at an even pace. */
  #pacedUntil = 0;
  #paceTimer: NodeJS.Timeout | undefined;

  constructor(grant: (bytes: number) => void, budget: PoolResources['windows']) {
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
    if (this.#released) return;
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

  /** No more will come: it grants no more, and returns its part of the budget. */
  release(): void {
    this.#released = true;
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
