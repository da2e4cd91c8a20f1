import type { WindowLease } from './window-budget.js';
import { PAUSE_MS, USUAL_WINDOW_BYTES, nextWindow, type Sample } from './window-policy.js';

const MAX_STEP_BYTES = 256 * 1024;
/** A grown window is refilled at most this much faster than one window a round trip, bar one burst. */
const PACE = 1.25;
const BURST_BYTES = 1024 * 1024;

/** How many bytes the host may send on one channel before its reader takes some. */
export class ReceiveWindow {
  readonly #grant: (bytes: number) => void;
  readonly #lease: WindowLease;
  /** What we aim at, and what we have reached on the way there. */
  #goalBytes: number;
  #sizeBytes: number;
  /** Granted, and not yet received. */
  #creditBytes: number;
  #baseRttMs = 0;
  #hasQueued = false;
  #tunedAt = -Infinity;
  #bytesSinceTuned = 0;
  /** When all grants so far would have been made, at an even pace. */
  #pacedUntil = 0;
  #paceTimer: NodeJS.Timeout | undefined;

  constructor(grant: (bytes: number) => void, lease: WindowLease) {
    this.#grant = grant;
    this.#lease = lease;
    this.#goalBytes = this.#sizeBytes = this.#creditBytes = lease.openingBytes;
  }

  get unreadBytes(): number {
    return this.#lease.unreadBytes;
  }

  get sizeBytes(): number {
    return this.#sizeBytes;
  }

  /** False if the host has sent more than it was granted, beyond the tenth of the window that ssh forgives too. */
  received(bytes: number): boolean {
    this.#creditBytes -= bytes;
    this.#lease.unreadBytes += bytes;
    this.#bytesSinceTuned += bytes;
    return this.#creditBytes >= -this.#sizeBytes / 10;
  }

  consumed(bytes: number): void {
    this.#lease.unreadBytes = Math.max(0, this.#lease.unreadBytes - bytes);
    if (this.#lease.ended) {
      this.#lease.cover(this.#lease.unreadBytes);
      return;
    }
    // Growth keeps step with the data. sshd reads ahead by all that it is granted, and chokes on a leap.
    this.#sizeBytes = this.#lease.afford(Math.min(this.#goalBytes, this.#sizeBytes + bytes));

    if (!this.#paceTimer) this.#refill();
    // Credit cannot be taken back, so a window that shrinks repays only as its bytes are read.
    this.#lease.cover(Math.max(this.#sizeBytes, this.#creditBytes + this.#lease.unreadBytes));
  }

  tune(
    sample: Omit<Sample, 'windowBytes' | 'unreadBytes' | 'bytesPerMs' | 'hasQueued'>,
    ceilingBytes: number,
  ): void {
    const now = performance.now();
    this.#lease.use();
    this.#baseRttMs = sample.baseRttMs;
    const own = {
      windowBytes: this.#sizeBytes,
      unreadBytes: this.#lease.unreadBytes,
      // A backlog that is read in a moment says nothing of the rate.
      bytesPerMs: this.#bytesSinceTuned / Math.max(PAUSE_MS, now - this.#tunedAt),
      hasQueued: this.#hasQueued,
    };
    this.#tunedAt = now;
    this.#bytesSinceTuned = 0;
    this.#goalBytes = nextWindow({ ...sample, ...own }, Math.min(ceilingBytes, this.#lease.budget.maxBytes));
    // Nothing else takes a window below the usual size.
    this.#hasQueued ||= this.#goalBytes < Math.min(this.#sizeBytes, USUAL_WINDOW_BYTES);
  }

  /** No more will come: it grants no more, and keeps only the budget of the bytes that are unread. */
  end(): void {
    clearTimeout(this.#paceTimer);
    this.#lease.end(this);
  }

  /** The unread bytes were dropped too. */
  release(): void {
    clearTimeout(this.#paceTimer);
    this.#lease.release();
  }

  #refill(): void {
    const freeBytes = this.#sizeBytes - this.#creditBytes - this.#lease.unreadBytes;
    if (freeBytes < Math.min(MAX_STEP_BYTES, this.#sizeBytes / 8)) return;
    const bytes = this.#sizeBytes > USUAL_WINDOW_BYTES ? this.#pace(freeBytes) : freeBytes;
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
}
