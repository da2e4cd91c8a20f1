import { Readable } from 'node:stream';
import { ignore } from '../../core/callback.js';
import { ByteQueue } from './byte-queue.js';

/** This much of each stream may lie unread before it takes up the window that both share. */
export const READ_AHEAD_BYTES = 1024 * 1024;

export interface OutputContext {
  /** The host may send this many more bytes. */
  consumed(bytes: number): void;
  firstRead?(): void;
  destroyed?(): void;
}

/** A command's stdout or stderr. Once it is destroyed, what still comes is dropped. */
export class Output extends Readable {
  readonly #context: OutputContext;
  readonly #unread = new ByteQueue();
  #readAheadBytes = READ_AHEAD_BYTES;
  /** Received, and not yet reported as consumed. */
  #heldBytes = 0;
  #wasRead = false;
  #wanted = false;
  #complete = false;
  #lateError: Error | undefined;

  constructor(context: OutputContext) {
    // What is unread waits in `#unread`. A stream's own buffer would keep an object for each chunk, however small.
    super({ highWaterMark: 1 });
    this.#context = context;
    // A stream that nobody uses must crash nothing. A reader that comes late finds the error in `errored`.
    this.on('error', ignore);
  }

  /** Whether anybody has read, piped, paused or destroyed it. */
  get claimed(): boolean {
    return this.#wasRead || this.readableFlowing !== null || this.destroyed;
  }

  get backedUp(): boolean {
    return this.#unread.length > READ_AHEAD_BYTES;
  }

  /** Copies the chunk. */
  receive(chunk: Buffer): void {
    this.#heldBytes += chunk.length;
    if (!this.destroyed) this.#unread.push(chunk);
    this.#deliver();
  }

  /** It ends once all that it has received is read. */
  complete(): void {
    this.#complete = true;
    this.#deliver();
  }

  /** It fails once all that it has received is read. */
  failWhenRead(error: Error): void {
    this.#lateError = error;
    this.#failIfRead(false);
  }

  override read(size?: number): unknown {
    const chunk: unknown = super.read(size);
    this.#failIfRead(chunk === null && Boolean(size));
    return chunk;
  }

  /** Lets the host send more, though nobody reads. */
  readFurtherAhead(): void {
    this.#readAheadBytes = Math.max(this.#readAheadBytes, this.#unread.length + READ_AHEAD_BYTES);
    this.#giveBackWindow();
  }

  override _read(): void {
    if (!this.#wasRead) this.#context.firstRead?.();
    this.#wasRead = this.#wanted = true;
    this.#deliver();
  }

  override _destroy(error: Error | null, callback: (error: Error | null) => void): void {
    while (this.#unread.shift());
    this.#context.destroyed?.();
    this.#giveBackWindow();
    callback(error);
  }

  #deliver(): void {
    for (let chunk; this.#wanted && (chunk = this.#unread.shift());) {
      // Cleared first, since `_read` may be called before `push` returns.
      this.#wanted = false;
      if (this.push(chunk)) this.#wanted = true;
    }
    this.#giveBackWindow();
    if (!this.#complete || this.#unread.length > 0 || this.destroyed) return;
    this.#complete = false;
    this.push(null);
  }

  /** `wantsMore` is for a reader that has asked for more bytes than are left. */
  #failIfRead(wantsMore: boolean): void {
    if (this.#lateError && this.#unread.length === 0 && (wantsMore || this.readableLength === 0))
      this.destroy(this.#lateError);
  }

  #giveBackWindow(): void {
    const bytes = this.#heldBytes - Math.max(0, this.#unread.length - this.#readAheadBytes);
    if (bytes <= 0) return;
    this.#heldBytes -= bytes;
    this.#context.consumed(bytes);
  }
}
