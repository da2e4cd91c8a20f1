import { detached } from '../../core/context.js';
import { afterRunTime, type Cancel } from '../../core/time/clock.js';

/** sshd reports what it has passed on in steps of 96 KiB, so this much may seem to be left when nothing is. */
const UNREPORTED_BYTES = 128 * 1024;
/** A host's kernel takes bytes for a slow target in bursts of over 1 MiB, so a pause of some seconds is no stall. */
const STALL_MS = 20_000;

/**
 * What we know of the bytes written to one channel. A host holds up to a window of them for a slow target, and drops
 * them if the tunnel closes. It grants new window as it passes them on, and confirms our close once it has none left.
 */
export class Delivery {
  hasSent = false;
  /** The host may hold the latest bytes. An answer from the target suggests that it does not. */
  inDoubt = false;
  /** The host has taken nothing for a long time, so nobody waits for the rest. */
  stalled = false;
  #heldBytes = 0;
  #onStall: (() => void) | undefined;
  #cancelTimer: Cancel | undefined;

  /** Whether the host surely holds some. */
  get backedUp(): boolean {
    return this.#heldBytes > UNREPORTED_BYTES;
  }

  sent(bytes: number): void {
    this.hasSent = this.inDoubt = true;
    this.#heldBytes += bytes;
  }

  granted(bytes: number): void {
    // Window that was not earned by taking bytes must not keep a drain waiting.
    if (bytes === 0 || this.#heldBytes === 0) return;
    this.#heldBytes = Math.max(0, this.#heldBytes - bytes);
    if (this.#onStall) this.watch(this.#onStall);
  }

  /** Calls back if the host stops taking bytes. */
  watch(onStall: () => void): void {
    this.stop();
    if (this.stalled) return;
    this.#onStall = onStall;
    this.#cancelTimer = detached(() =>
      afterRunTime(STALL_MS, () => {
        this.stop();
        this.stalled = true;
        onStall();
      }),
    );
  }

  stop(): void {
    this.#cancelTimer?.();
    this.#cancelTimer = this.#onStall = undefined;
  }
}
