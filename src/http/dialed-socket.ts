import type { Socket } from 'node:net';
import { Duplex, finished } from 'node:stream';
import type { Endpoint } from '../core/address.js';
import { ignore } from '../core/callback.js';
import { MAX_TIMER_MS } from '../core/check.js';
import type { Dialer } from '../core/dialer.js';
import { asError } from '../core/errors.js';

type Done = (error?: Error | null) => void;

/** A dialer may give a plain Duplex, which has none of these. */
type Stream = Duplex & Partial<Pick<Socket, 'ref' | 'unref'>> & { via?: string };

export interface Owner {
  /** Must destroy whatever the HTTP client holds: this socket, or the TLS socket on top of it. */
  fail(error: Error): void;
  /** Only with TLS on top. Whether it has written all of its data, so that only its goodbye can follow. */
  isTlsEnding?: () => boolean;
}

/**
 * What HTTP clients need of a net.Socket, over a dial that may still be under way. An agent must return its
 * socket at once: until then Node neither times a request out, nor aborts it, nor counts it for `maxSockets`.
 */
export class DialedSocket extends Duplex {
  bytesRead = 0;
  bytesWritten = 0;
  timeout: number | undefined;
  readonly remoteAddress: string | undefined;
  readonly remotePort: number | undefined;

  readonly #owner: Owner;
  readonly #dial = new AbortController();
  #stream: Stream | undefined;
  /** The write or the end that waits for the dial. */
  #waiting: { run: (stream: Stream) => void; done: Done } | undefined;
  #idleTimer: NodeJS.Timeout | undefined;
  #referenced = true;

  constructor(dialer: Dialer, to: Endpoint, owner: Owner) {
    // Node destroys a TLS socket, unread bytes and all, as soon as the stream under it closes.
    const underTls = owner.isTlsEnding !== undefined;
    super({ allowHalfOpen: underTls, autoDestroy: !underTls });
    this.#owner = owner;
    this.remoteAddress = 'host' in to ? to.host : undefined;
    this.remotePort = 'port' in to ? to.port : undefined;
    this.#connect(dialer, to).catch((error: unknown) => this.#fail(asError(error)));
  }

  get connecting(): boolean {
    return !this.#stream && !this.destroyed;
  }

  /** The name of the host that carries it, as on a TunnelSocket. */
  get via(): string | undefined {
    return this.#stream?.via;
  }

  async #connect(dialer: Dialer, to: Endpoint): Promise<void> {
    const stream: Stream = await dialer.dial(to, { signal: this.#dial.signal, allowHalfOpen: true });
    stream.on('error', ignore);
    if (this.destroyed) {
      stream.destroy();
      return;
    }
    this.#stream = stream;
    // After the EOF every byte is here, and a failure matters only to a write.
    finished(stream, { writable: false }, (error) => (error ? this.#fail(error) : this.push(null)));
    stream.on('data', (chunk: Buffer) => {
      this.bytesRead += chunk.length;
      this.#idleTimer?.refresh();
      if (!this.push(chunk)) stream.pause();
    });
    stream.resume();
    if (!this.#referenced) stream.unref?.();
    this.#idleTimer?.refresh();
    this.#waiting?.run(stream);
    this.#waiting = undefined;
    // Outside this promise, which would pass a listener's exception off as a failed dial.
    process.nextTick(() => this.destroyed || this.emit('connect'));
  }

  #fail(error: Error): void {
    if (this.destroyed) return;
    this.#owner.fail(error);
    this.destroy();
  }

  #whenOpen(run: (stream: Stream) => void, done: Done): void {
    if (this.#stream) run(this.#stream);
    else this.#waiting = { run, done };
  }

  #send(bytes: Buffer, done: Done): void {
    this.bytesWritten += bytes.length;
    this.#whenOpen((stream) => {
      stream.write(bytes, (error) => {
        this.#idleTimer?.refresh();
        // TLS answers a close with a goodbye of its own, which nobody is left to hear.
        if (!error || (stream.readableEnded && this.#owner.isTlsEnding?.())) {
          done();
          return;
        }
        const cause = stream.errored ?? error;
        this.#fail(cause);
        done(cause);
      });
    }, done);
  }

  override _read(): void {
    this.#stream?.resume();
  }

  override _write(chunk: Buffer, _encoding: BufferEncoding, done: Done): void {
    this.#send(chunk, done);
  }

  override _writev(chunks: { chunk: Buffer }[], done: Done): void {
    this.#send(Buffer.concat(chunks.map(({ chunk }) => chunk)), done);
  }

  override _final(done: Done): void {
    this.#whenOpen((stream) => stream.end(() => done()), done);
  }

  override _destroy(error: Error | null, done: Done): void {
    clearTimeout(this.#idleTimer);
    this.#idleTimer = undefined;
    if (this.#stream) this.#stream.destroy();
    else this.#dial.abort(error ?? undefined);
    this.#waiting?.done(error ?? new Error('the socket was closed before it had connected'));
    this.#waiting = undefined;
    done(error);
  }

  setTimeout(ms: number, onTimeout?: () => void): this {
    if (this.destroyed) return this;
    this.timeout = ms;
    clearTimeout(this.#idleTimer);
    // A longer timer would fire at once.
    const delayMs = Math.min(ms, MAX_TIMER_MS);
    this.#idleTimer = ms > 0 ? setTimeout(() => this.emit('timeout'), delayMs).unref() : undefined;
    if (onTimeout && ms > 0) this.once('timeout', onTimeout);
    else if (onTimeout) this.off('timeout', onTimeout);
    return this;
  }

  ref(): this {
    this.#referenced = true;
    this.#stream?.ref?.();
    return this;
  }

  unref(): this {
    this.#referenced = false;
    this.#stream?.unref?.();
    return this;
  }

  destroySoon(): void {
    this.end(() => this.destroy());
  }

  /** The TCP connection is the dialer's, and so are its settings. */
  setNoDelay(): this {
    return this;
  }

  setKeepAlive(): this {
    return this;
  }
}
