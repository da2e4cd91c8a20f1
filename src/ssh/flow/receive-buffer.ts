import { Queue } from '../../core/queue.js';

/** Chunks below this size are joined, so that a slow reader's bytes are not mostly overhead. */
const SMALL_BYTES = 4096;
const PACKET_OVERHEAD_BYTES = 64;
const MAX_DILUTION = 4;
/** For a chunk that has to wait, since a window's worth may pile up behind it. */
const MAX_WAITING_DILUTION = 1.1;

/** For each read of which views were handed out, the channel that has them. */
const viewers = new WeakMap<ArrayBufferLike, ReceiveBuffer>();

/** ssh2 decrypts in place, so a channel's bytes must not stay in a read that another channel may have a view of. */
export function wipe(chunk: Buffer): void {
  chunk.fill(0);
}

/** Moves a chunk out of its read, to memory of its own. Node's shared pool would show it to other buffers. */
export function takeOut(chunk: Buffer, before?: Buffer): Buffer {
  const copy = Buffer.allocUnsafeSlow((before?.length ?? 0) + chunk.length);
  chunk.copy(copy, before?.copy(copy));
  wipe(chunk);
  return copy;
}

/**
 * What a channel has received and its reader has not yet taken.
 *
 * A chunk is a view of a whole read: whoever keeps it keeps all of that alive, and can see all of it. So it is
 * copied, unless the reads consist largely of this channel's own bytes and no other channel has a view of this one.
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
      this.#chunks.push(takeOut(chunk, last));
      return;
    }
    if (last) this.#chunks.push(last);
    const maxDilution = last ? MAX_WAITING_DILUTION : MAX_DILUTION;
    const wasteful = this.#dilution > maxDilution && readBytes > chunk.length * maxDilution;
    const viewed = !wasteful && chunk.length > Buffer.poolSize && this.#claim(chunk);
    this.#chunks.push(viewed ? chunk : takeOut(chunk));
  }

  shift(): Buffer | undefined {
    return this.#chunks.shift();
  }

  /** Whether this channel may hand out a view of the chunk's read. */
  #claim(chunk: Buffer): boolean {
    const viewer = viewers.get(chunk.buffer);
    if (!viewer) viewers.set(chunk.buffer, this);
    return !viewer || viewer === this;
  }
}
