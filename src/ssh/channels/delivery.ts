import { backgroundTimer, type Cancel } from '../../core/time/clock.js';
import type { SendScheduler } from '../flow/send-scheduler.js';

/** sshd reports what it has passed on in steps of 96 KiB, so this much may seem to be left when nothing is. */
const UNREPORTED_BYTES = 128 * 1024;
/** A host's kernel takes bytes for a slow target in bursts of over 1 MiB, so a pause of some seconds is no stall. */
const STALL_MS = 20_000;
/** After a stall, the host has this long to confirm our close, and so to show that it held nothing. */
const LAST_CHANCE_MS = 2000;
/** A target that has said nothing for this long does not answer as it reads. */
const QUIET_MS = 3000;
const CHECK_MS = 100;

/**
 * What we know of the bytes written to one channel. They wait for the link, and then in the host, which holds up to a
 * window of them for a slow target, and drops them if the tunnel closes. It grants new window as it passes them on, and
 * confirms our close once it has none left.
 */
export class Delivery {
  sentBytes = 0;
  /** The host may hold the latest bytes. An answer from the target suggests that it does not. */
  inDoubt = false;
  readonly #link: SendScheduler;
  /** How much of all that the link carries must arrive, for these bytes to have arrived too. */
  #placeOnLink = 0;
  #heldBytes = 0;
  #movedAt = -Infinity;
  #answeredAt = -Infinity;
  /** For how long nothing has moved. It counts checks, so a pause of this process counts little. */
  #stillMs = 0;
  #cancelCheck: Cancel | undefined;

  constructor(link: SendScheduler) {
    this.#link = link;
  }

  /** Whether some have yet to reach the host. */
  get onLink(): boolean {
    return this.#arrivedBytes < this.#placeOnLink;
  }

  /** Whether the host seems to hold some. A few servers report in larger steps than sshd. */
  get backedUp(): boolean {
    return this.#heldBytes > UNREPORTED_BYTES;
  }

  /** Whether the target answers a recent upload, of which the host's kernel may hold megabytes. */
  get answering(): boolean {
    const now = performance.now();
    return (
      this.sentBytes > UNREPORTED_BYTES && now - this.#answeredAt < QUIET_MS && now - this.#movedAt < STALL_MS
    );
  }

  /** The host has taken nothing for a long time. */
  get stalled(): boolean {
    return this.#stillMs >= STALL_MS;
  }

  /** It has not confirmed our close after that either, so nobody waits for the rest. */
  get givenUp(): boolean {
    return this.#stillMs >= STALL_MS + LAST_CHANCE_MS;
  }

  /** A write waits for its turn on the link. */
  queued(): void {
    this.#placeOnLink = Infinity;
  }

  /** Call it once the link has counted them. */
  sent(bytes: number): void {
    this.#placeOnLink = this.#link.sentBytes;
    if (bytes === 0) return;
    this.inDoubt = true;
    this.sentBytes += bytes;
    this.#heldBytes += bytes;
    this.#moved();
  }

  granted(bytes: number): void {
    // Window that was not earned by taking bytes must not keep a drain waiting.
    if (bytes === 0 || this.#heldBytes === 0) return;
    this.#heldBytes = Math.max(0, this.#heldBytes - bytes);
    this.#moved();
  }

  targetAnswered(): void {
    this.#answeredAt = performance.now();
  }

  /** Calls back at short intervals, until it is stopped or given up. */
  watch(check: () => void): void {
    if (this.#cancelCheck || this.givenUp) return;
    const [wasOnLink, arrivedBytes] = [this.onLink, this.#arrivedBytes];
    this.#cancelCheck = backgroundTimer(CHECK_MS, () => {
      // To wait behind other sockets' bytes, on a link that moves, is no stall.
      this.#stillMs = wasOnLink && this.#arrivedBytes > arrivedBytes ? 0 : this.#stillMs + CHECK_MS;
      this.#cancelCheck = undefined;
      this.watch(check);
      check();
    });
  }

  stop(): void {
    this.#cancelCheck?.();
    this.#cancelCheck = undefined;
  }

  get #arrivedBytes(): number {
    return this.#link.sentBytes - this.#link.unconfirmedBytes;
  }

  #moved(): void {
    this.#movedAt = performance.now();
    if (!this.givenUp) this.#stillMs = 0;
  }
}
