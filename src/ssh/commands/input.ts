import { Writable } from 'node:stream';
import { ignore } from '../../core/callback.js';
import { writeAll } from '../../socket/byte-stream.js';
import type { Channel } from '../channels/channel.js';

type Callback = (error?: Error | null) => void;

export interface InputContext {
  /** Runs what may call the owner's listeners. */
  guard(work: () => void): void;
  /** It was destroyed with an error, or with bytes unsent. Gives the error for a write that is under way. */
  cut(cause: Error | null): Error;
}

/** A command's stdin. */
export class Input extends Writable {
  readonly #channel: Channel;
  readonly #context: InputContext;
  #pending: Callback | undefined;

  constructor(channel: Channel, context: InputContext) {
    super();
    this.#channel = channel;
    this.#context = context;
    // A command may end without reading its input, and that must crash nothing.
    this.on('error', ignore);
  }

  override _writev(writes: { chunk: Buffer }[], callback: Callback): void {
    this.#pending = callback;
    const chunks = writes.map(({ chunk }) => chunk);
    writeAll(this.#channel, chunks, ignore, this.#complete);
  }

  override _final(callback: Callback): void {
    this.#pending = callback;
    this.#channel.end(this.#complete);
  }

  override _destroy(error: Error | null, callback: Callback): void {
    const pending = this.#pending;
    this.#pending = undefined;
    if (error || pending || this.writableLength > 0) {
      const unsent = this.#context.cut(error);
      if (pending) process.nextTick(pending, error ?? unsent);
    } else this.#channel.end(ignore);
    callback(error);
  }

  readonly #complete = (): void => {
    const pending = this.#pending;
    this.#pending = undefined;
    if (pending) this.#context.guard(pending);
  };
}
