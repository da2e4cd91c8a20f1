// The memory that the receive windows of one pool may claim. SSH cannot take a window back, so whatever a host was
// granted may arrive at any time, whether or not anybody reads.
import { FLOOR_BYTES, USUAL_WINDOW_BYTES } from './window-policy.js';

/** What all sockets together open with, above `FLOOR_BYTES` each. */
const OPENING_BYTES = 128 * 1024 * 1024;
/** A new socket gets this share of what is left of that, so windows shrink as their number grows. */
const OPENING_SHARE = 1 / 32;
/** A grown window that has carried no download for this long holds no memory, and counts for only a share of its size. */
const IDLE_MS = 1000;
const IDLE_SHARE = 1 / 4;
const SWEEP_GAP_MS = 250;
/** How much of a budget one tenant may hold. */
const TENANT_SHARE = 1 / 4;

/** For a socket that has ended, and that its owner drops without reading or destroying it. */
const forgotten = new FinalizationRegistry<WindowLease>((lease) => lease.release());

export class WindowBudget {
  /** The largest window of one socket. */
  readonly maxBytes: number;
  /** What is left of `totalWindowBytes`. Below 0 when idle sockets have resumed, until the windows have shrunk. */
  spareBytes: number;
  openingSpareBytes: number;
  /** Those that have grown, and count in full. */
  readonly active = new Set<WindowLease>();
  /** What a lease is charged to: this budget, and the one that it is a share of. */
  readonly charged: readonly WindowBudget[];
  readonly #totalBytes: number;
  readonly #whole: WindowBudget | undefined;
  #sweptAt = -Infinity;

  constructor(maxBytes: number, totalBytes: number, whole?: WindowBudget) {
    this.maxBytes = maxBytes;
    this.spareBytes = this.#totalBytes = totalBytes;
    this.openingSpareBytes = whole ? OPENING_BYTES * TENANT_SHARE : OPENING_BYTES;
    this.charged = whole ? [this, whole] : [this];
    this.#whole = whole;
  }

  /** A part of this budget for one tenant, whose unread sockets then leave most of it to the others. */
  share(): WindowBudget {
    return new WindowBudget(this.maxBytes, Math.floor(this.#totalBytes * TENANT_SHARE), this);
  }

  /** For a channel that is about to open. Release it when none of its bytes is held. */
  lease(): WindowLease {
    const spareBytes = this.#whole
      ? Math.min(this.#whole.openingSpareBytes, this.openingSpareBytes / TENANT_SHARE)
      : this.openingSpareBytes;
    const shareBytes = FLOOR_BYTES + Math.floor(spareBytes * OPENING_SHARE);
    return new WindowLease(this, Math.min(this.maxBytes, USUAL_WINDOW_BYTES, shareBytes));
  }

  /** Looks for idle windows. It runs only when one is short of room, so an idle pool has no timer. */
  reclaim(): void {
    const now = performance.now();
    if (now - this.#sweptAt < SWEEP_GAP_MS) return;
    this.#sweptAt = now;
    for (const lease of this.active) lease.restIfUnusedSince(now - IDLE_MS);
  }
}

/** One channel's part of the budget: the window that it opens with, and what it borrows to grow. */
export class WindowLease {
  readonly budget: WindowBudget;
  readonly openingBytes: number;
  /** Received, and not yet taken by the reader. */
  unreadBytes = 0;
  /** No more will arrive. */
  ended = false;
  /** Its part of the budget's opening bytes. */
  #openedBytes = 0;
  #borrowedBytes = 0;
  #chargedBytes = 0;
  #usedAt = 0;
  #resting = false;

  constructor(budget: WindowBudget, openingBytes: number) {
    this.budget = budget;
    this.openingBytes = openingBytes;
    this.cover(openingBytes);
  }

  /** The largest window up to `wantedBytes` that it can have now. */
  afford(wantedBytes: number): number {
    const heldBytes = this.openingBytes + this.#borrowedBytes;
    let affordedBytes = wantedBytes;
    for (const budget of this.budget.charged) {
      if (affordedBytes > heldBytes + budget.spareBytes) budget.reclaim();
      affordedBytes = Math.min(affordedBytes, Math.max(this.openingBytes, heldBytes + budget.spareBytes));
    }
    return affordedBytes;
  }

  /** Borrows or repays, so that it covers this many bytes. Until its end it keeps what it opened with. */
  cover(windowBytes: number): void {
    const openedBytes = Math.max(
      0,
      Math.min(this.openingBytes, this.ended ? windowBytes : Infinity) - FLOOR_BYTES,
    );
    for (const budget of this.budget.charged) budget.openingSpareBytes -= openedBytes - this.#openedBytes;
    this.#openedBytes = openedBytes;
    const borrowedBytes = Math.max(0, windowBytes - this.openingBytes);
    if (borrowedBytes === this.#borrowedBytes) return;
    this.#borrowedBytes = borrowedBytes;
    this.#charge();
  }

  /** A download is running on it. */
  use(): void {
    this.#usedAt = performance.now();
    this.#resting = false;
    this.#charge();
  }

  restIfUnusedSince(time: number): void {
    this.#resting = this.#usedAt < time && this.unreadBytes === 0;
    this.#charge();
  }

  /** From now on it covers only the unread bytes, until `holder` has given them out or is itself dropped. */
  end(holder: object): void {
    if (this.ended) return;
    this.ended = true;
    this.cover(this.unreadBytes);
    if (this.unreadBytes > FLOOR_BYTES) forgotten.register(holder, this);
  }

  /** Nothing is held any more. Calling it again does nothing. */
  release(): void {
    this.ended = true;
    this.unreadBytes = 0;
    this.cover(0);
  }

  #charge(): void {
    const chargedBytes = Math.ceil(this.#borrowedBytes * (this.#resting ? IDLE_SHARE : 1));
    for (const budget of this.budget.charged) {
      budget.spareBytes -= chargedBytes - this.#chargedBytes;
      budget.active[chargedBytes > 0 && !this.#resting ? 'add' : 'delete'](this);
    }
    this.#chargedBytes = chargedBytes;
  }
}
