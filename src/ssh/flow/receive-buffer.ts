import { copyOf } from '../../core/encoding.js';
import { Queue } from '../../core/queue.js';

/** Chunks below this size are joined, so that a slow reader's bytes are not mostly overhead. */
const SMALL_BYTES = 4096;
/** The header of a data packet and its least padding fit in this. A second packet beside them does not. */
const FRAME_BYTES = 32;

/**
 * What a channel has received and its reader has not yet taken.
 *
 * A chunk is often a view of a whole read: whoever kept it would keep all of that alive, and could see all of it. So it
 * is copied, unless ssh2 has put its packet in memory of its own. What is unread then holds no more than its size,
 * whatever else the host sends.
 */
export class ReceiveBuffer {
  readonly #chunks = new Queue<Buffer>();

  get empty(): boolean {
    return this.#chunks.length === 0;
  }

  push(chunk: Buffer): void {
    const last = this.#chunks.pop();
    if (last && last.length + chunk.length <= SMALL_BYTES) {
      this.#chunks.push(copyOf(last, chunk));
      return;
    }
    if (last) this.#chunks.push(last);
    this.#chunks.push(chunk.buffer.byteLength - chunk.length <= FRAME_BYTES ? chunk : copyOf(chunk));
  }

  shift(): Buffer | undefined {
    return this.#chunks.shift();
  }
}
