import type { Socket } from 'node:net';
import { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';

/** Closes a socket so that its peer sees an error. A unix socket has no such close. */
export function reset(socket: Socket): void {
  // libuv refuses to reset a socket whose shutdown has begun. Its peer has been sent all of it by then.
  const hasEnded = socket.writableEnded && socket.writableLength === 0;
  if (hasEnded || socket.destroyed || socket.remoteFamily === undefined) socket.destroy();
  else socket.resetAndDestroy();
}

/** The network between a client's socket and the SSH server. It needs no back-pressure: SSH's windows bound what it holds. */
export class Link extends Duplex {
  readonly #socket: Socket;
  #frozen = false;

  constructor(socket: Socket) {
    super();
    this.#socket = socket;
    // A frozen link reads on, and so it is freed when the client gives up.
    socket.on('data', (chunk: Buffer) => this.#frozen || this.push(chunk));
    socket.on('error', ignore).on('close', () => this.destroy());
  }

  freeze(): void {
    this.#frozen = true;
  }

  cut(): void {
    reset(this.#socket);
    this.destroy();
  }

  override _read(): void {
    // The socket is never paused.
  }

  override _write(chunk: Buffer, _encoding: BufferEncoding, done: () => void): void {
    if (!this.#frozen && this.#socket.writable) this.#socket.write(chunk);
    done();
  }

  override _final(done: () => void): void {
    if (!this.#frozen) this.#socket.destroySoon();
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#socket.destroy();
    done(error);
  }
}
