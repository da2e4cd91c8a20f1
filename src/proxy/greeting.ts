// Reads what a client says before its stream begins, and leaves every later byte in the socket.
import type { Duplex } from 'node:stream';
import { onAbort } from '../core/abort.js';
import { afterRunTime, type Cancel } from '../core/time/clock.js';
import { formatMs } from '../core/text.js';

/** For the whole greeting, however it is dripped. */
export const GREETING_MS = 10_000;

/** A client that we turn away, with the bytes that tell it so. */
export class Refusal extends Error {
  readonly reply: Buffer;
  readonly reason: 'protocol' | 'auth';

  constructor(cause: string, reply: Buffer, reason: Refusal['reason'] = 'protocol') {
    super(cause);
    this.reason = reason;
    this.reply = reply;
  }
}

/** One message of a greeting. */
export interface Message<T> {
  /** Gives nothing while the message is incomplete, and throws a Refusal if it is malformed or too long. */
  parse(bytes: Buffer): { value: T; length: number } | undefined;
  /** The answer to a client that never completes it. */
  unfinished(cause: string): Refusal;
}

export class Greeting {
  readonly #socket: Duplex;
  /** Stops listening to the socket. */
  readonly end: Cancel;
  /** Why no more will be read. */
  #stopped: string | undefined;
  #wake: (() => void) | undefined;

  constructor(socket: Duplex, closed: AbortSignal) {
    this.#socket = socket;
    const onReadable = (): void => this.#wake?.();
    const onEnd = (): void => this.#stop('the client hung up in the middle of its request');
    socket.on('readable', onReadable).on('end', onEnd).on('close', onEnd);
    const cancels = [
      () => socket.off('readable', onReadable).off('end', onEnd).off('close', onEnd),
      afterRunTime(GREETING_MS, () => this.#stop(`no whole request within ${formatMs(GREETING_MS)}`)),
      onAbort(closed, () => this.#stop('the listener was closed before the request was whole')),
    ];
    this.end = () => cancels.forEach((cancel) => cancel());
  }

  #stop(cause: string): void {
    this.#stopped ??= cause;
    this.#wake?.();
  }

  async read<T>(message: Message<T>): Promise<T> {
    let bytes = Buffer.alloc(0);
    for (;;) {
      if (this.#stopped !== undefined) throw message.unfinished(this.#stopped);
      const chunk = this.#socket.read() as Buffer | null;
      if (chunk === null) {
        await new Promise<void>((resolve) => (this.#wake = resolve));
        continue;
      }
      bytes = Buffer.concat([bytes, chunk]);
      const parsed = message.parse(bytes);
      if (!parsed) continue;
      if (parsed.length < bytes.length) this.#socket.unshift(bytes.subarray(parsed.length));
      return parsed.value;
    }
  }

  reply(bytes: Buffer): void {
    this.#socket.write(bytes);
  }
}
