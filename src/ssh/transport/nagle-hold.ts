import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { detached } from '../../core/context.js';

/** A timer of 1 ms may fire at once. */
const MAX_HOLD_MS = 2;

/**
 * Has the kernel hold the next write until the peer answers the last, by turning Nagle's algorithm on for a moment.
 * The held write then acknowledges that answer, which would otherwise take a packet of its own.
 */
export class NagleHold {
  readonly #socket: Socket;
  readonly #expired: () => void;
  #holding = false;
  #timer: NodeJS.Timeout | undefined;

  /** `expired` is called a moment after the last hold began, however it ended. */
  static of(transport: Duplex, expired: () => void): NagleHold | undefined {
    // Other kernels may keep a held write after the algorithm is turned off.
    const possible = process.platform === 'linux' && transport instanceof Socket;
    return possible ? new NagleHold(transport, expired) : undefined;
  }

  private constructor(socket: Socket, expired: () => void) {
    this.#socket = socket.setNoDelay(true);
    this.#expired = expired;
  }

  begin(): void {
    this.#holding = true;
    this.#socket.setNoDelay(false);
    if (this.#timer) this.#timer.refresh();
    else this.#timer = detached(() => setTimeout(this.#expire, MAX_HOLD_MS));
  }

  /** Sends what may still be held. Gives whether there was a hold. */
  end(): boolean {
    if (!this.#holding) return false;
    this.#holding = false;
    this.#socket.setNoDelay(true);
    return true;
  }

  destroy(): void {
    clearTimeout(this.#timer);
  }

  readonly #expire = (): void => {
    this.#timer = undefined;
    this.end();
    this.#expired();
  };
}
