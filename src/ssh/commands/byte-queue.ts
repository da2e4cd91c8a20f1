import { Queue } from '../../core/queue.js';

const BLOCK_BYTES = 16 * 1024;

/** Bytes in order, copied into blocks, so that what they cost does not depend on the size of their packets. */
export class ByteQueue {
  readonly #filled = new Queue<Buffer>();
  /** The block that is being filled. Its bytes from `#start` to `#end` are queued. */
  #block = Buffer.alloc(0);
  #start = 0;
  #end = 0;
  #length = 0;

  get length(): number {
    return this.#length;
  }

  push(chunk: Buffer): void {
    this.#length += chunk.length;
    const copied = chunk.copy(this.#block, this.#end);
    this.#end += copied;
    if (copied === chunk.length) return;
    if (this.#start < this.#end) this.#filled.push(this.#block.subarray(this.#start));
    this.#block = Buffer.alloc(Math.max(BLOCK_BYTES, chunk.length - copied));
    this.#start = 0;
    this.#end = chunk.copy(this.#block, 0, copied);
  }

  shift(): Buffer | undefined {
    if (this.#length === 0) return undefined;
    let chunk = this.#filled.shift();
    if (!chunk) {
      chunk = this.#block.subarray(this.#start, this.#end);
      this.#start = this.#end;
    }
    this.#length -= chunk.length;
    return chunk;
  }

  takeAll(): Buffer {
    const chunks: Buffer[] = [];
    for (let chunk; (chunk = this.shift());) chunks.push(chunk);
    return Buffer.concat(chunks);
  }
}
