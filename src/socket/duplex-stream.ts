import type { Duplex } from 'node:stream';
import { isError, TunnelError } from '../core/errors.js';
import type { ByteStream, ByteSink } from './byte-stream.js';

/** A large write goes in slices, so that its progress can hold off an idle timeout. */
const SLICE_BYTES = 64 * 1024;

/** What a stream may have of a TunnelSocket. */
type Extras = {
  via?: unknown;
  ref?(): unknown;
  unref?(): unknown;
  abandon?(): void;
  bytesAbove?: () => number;
} & Partial<Pick<ByteStream, 'confirmAlive' | 'draining'>>;

/** The stream of any dialer, under a TunnelSocket. */
export class DuplexStream implements ByteStream {
  readonly #stream: Duplex & Extras;
  #sink: ByteSink | undefined;
  #handedBytes = 0;

  constructor(stream: Duplex) {
    this.#stream = stream;
  }

  get via(): string | undefined {
    return typeof this.#stream.via === 'string' ? this.#stream.via : undefined;
  }

  get draining(): boolean {
    return this.#stream.draining === true;
  }

  attach(sink: ByteSink): void {
    this.#sink = sink;
    const stream = this.#stream;
    if ('bytesAbove' in stream) stream.bytesAbove = () => sink.writtenBytes() - this.#handedBytes;
    const closed = (error: unknown = stream.errored): void => {
      if (!stream.readableEnded) this.#fail(error);
      else if (isError(error)) sink.failAfterEnd(error);
    };
    stream.on('data', (chunk: Buffer) => sink.data(chunk) || stream.pause());
    stream.on('end', () => sink.eof()).on('error', closed);
    stream.on('draining', () => sink.news('draining')).on('silent', () => sink.news('silent'));
    if (stream.readableEnded) sink.eof();
    if (stream.destroyed) closed();
    else stream.on('close', () => closed()).resume();
  }

  write(chunk: Buffer, done: () => void): void {
    this.#handedBytes += Math.min(chunk.length, SLICE_BYTES);
    this.#stream.write(chunk.subarray(0, SLICE_BYTES), (error) => {
      if (error) this.#fail();
      else if (chunk.length <= SLICE_BYTES) done();
      else {
        this.#sink?.progress();
        this.write(chunk.subarray(SLICE_BYTES), done);
      }
    });
  }

  end(done: () => void): void {
    if (this.#stream.errored) this.#fail();
    else if (this.#stream.writableEnded || this.#stream.destroyed) done();
    else this.#stream.end((error?: Error | null) => (error ? this.#fail() : done()));
  }

  resume(): void {
    this.#stream.resume();
  }

  confirmAlive(): boolean | Promise<boolean> {
    return this.#stream.confirmAlive?.() ?? true;
  }

  setRef(ref: boolean): void {
    if (ref) this.#stream.ref?.();
    else this.#stream.unref?.();
  }

  close(abandoned: boolean): void {
    if (abandoned) this.#stream.abandon?.();
    this.#stream.destroy();
  }

  #fail(error: unknown = this.#stream.errored): void {
    const cut = (): Error =>
      new TunnelError('lost', 'the stream closed before its end', { phase: 'stream', host: this.via });
    this.#sink?.fail(isError(error) ? error : cut());
  }
}
