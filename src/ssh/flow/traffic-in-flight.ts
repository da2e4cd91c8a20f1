/**
 * One direction of one channel: the bytes that the host may yet account for, by sending data within our window or by
 * granting window for our data. Only those show that a rekey waits behind earlier traffic.
 */
export class TrafficInFlight {
  #bytes = 0;
  #heldBytes = 0;

  /** `held` says that our message waits for the end of a rekey, so that the host cannot know of it yet. */
  add(bytes: number, held: boolean): void {
    if (held) this.#heldBytes += bytes;
    else this.#bytes += bytes;
  }

  /** Gives how many of these bytes were expected. */
  settle(bytes: number): number {
    const expected = Math.min(bytes, this.#bytes);
    this.#bytes -= expected;
    return expected;
  }

  /** The rekey is over, and what it held has been sent. */
  release(): void {
    this.#bytes += this.#heldBytes;
    this.#heldBytes = 0;
  }
}
