import { Queue } from '../../core/queue.js';

/** Chunks below this size are joined, so that a slow reader's bytes are not mostly overhead. */
const SMALL_BYTES = 4096;
const PACKET_OVERHEAD_BYTES = 64;
const MAX_DILUTION = 4;

/**
 * What a channel has received and its reader has not yet taken.
 *
 * A chunk is a view of a whole read, and whoever keeps it keeps all of that alive. So it is copied, unless
 * the reads consist largely of this channel's own bytes.
 */
export class ReceiveBuffer {
  readonly #chunks = new Queue<Buffer>();
  /** How many bytes the tunnel has lately received for each byte of this channel. */
  #dilution = 2 * MAX_DILUTION;
  #tunnelBytes = 0;

  get empty(): boolean {
    return this.#chunks.length === 0;
  }

  /** `tunnelBytes` is all that the tunnel has received so far, this chunk included. */
  push(chunk: Buffer, tunnelBytes: number): void {
    const readBytes = chunk.buffer.byteLength;
    const spannedBytes = Math.min(readBytes, tunnelBytes - this.#tunnelBytes + PACKET_OVERHEAD_BYTES);
    this.#tunnelBytes = tunnelBytes;
    this.#dilution += (spannedBytes / chunk.length - this.#dilution) / 8;

    const last = this.#chunks.pop();
    if (last && last.length + chunk.length <= SMALL_BYTES) {
      this.#chunks.push(Buffer.concat([last, chunk]));
      return;
    }
    if (last) this.#chunks.push(last);
    const wasteful = this.#dilution > MAX_DILUTION && readBytes > chunk.length * MAX_DILUTION;
    this.#chunks.push(wasteful ? Buffer.from(chunk) : chunk);
  }

  shift(): Buffer | undefined {
    return this.#chunks.shift();
  }
}
