import { type AddressInfo, isIP, type Server, type SocketReadyState } from 'node:net';
import { Duplex } from 'node:stream';
import { onAbort } from '../core/abort.js';
import { type Endpoint, parseAddress } from '../core/address.js';
import { ignore } from '../core/callback.js';
import { checkNumber, configError, MAX_TIMER_MS } from '../core/check.js';
import { currentContext, NO_CONTEXT } from '../core/context.js';
import { checkDialer, type Dialer, dialStream } from '../core/dialer.js';
import { asError, TunnelError } from '../core/errors.js';
import { type ByteStream, type TunnelNews, writeAll } from './byte-stream.js';
import { DuplexStream } from './duplex-stream.js';
import { connectError, droppedWriteError, streamError, writeAfterEofError } from './socket-errors.js';

/** Each chunk in a stream's buffer costs some 200 bytes, however small it is. Those that wait outside it are joined. */
const MAX_BUFFERED_CHUNKS = 64;

/** As in `net.connect`. Its other options are accepted, and mean nothing in a tunnel. */
export interface SocketConnectOptions {
  port?: number;
  /** Default: `localhost`, as the SSH host sees it. */
  host?: string;
  path?: string;
  signal?: AbortSignal;
  timeout?: number;
}

function connectOptions(first: number | string | SocketConnectOptions, host?: string): SocketConnectOptions {
  if (typeof first === 'object') return { ...first };
  return typeof first === 'string' && !/^\d+$/.test(first) ? { path: first } : { port: Number(first), host };
}

type Callback = (error?: Error | null) => void;

type State =
  | { name: 'unconnected'; dialer: Dialer | undefined }
  | { name: 'connecting'; dial: AbortController }
  | { name: 'open'; stream: ByteStream }
  /** It has failed, and is destroyed as soon as its owner has had the chance to listen. */
  | { name: 'failing'; stream: ByteStream }
  | { name: 'closed' };

/**
 * One byte stream to a target, which stands in for `net.Socket`. Its owner listens for `error`. Unlike there, a bad port is
 * an `error` event, an abort gives the signal's reason, and a `data` listener that throws destroys only its socket.
 */
export class TunnelSocket extends Duplex {
  /** The name of the host that carries it, once it is connected. */
  via: string | undefined;
  /** The target as it was given. Under `listen`, the peer as the host saw it. */
  remoteAddress: string | undefined;
  remotePort: number | undefined;
  /** Never set: the SSH host does not tell its own end of the connection. */
  declare readonly localAddress?: string;
  declare readonly localPort?: number;
  declare readonly localFamily?: string;
  /** Set only by a server of Node's that is handed the socket. */
  readonly server: Server | null = null;
  bytesRead = 0;
  /**
   * How many bytes a socket on top of this one has yet to hand down. A drain waits for those too.
   * @internal
   */
  bytesAbove: (() => number) | undefined;
  /** What `setTimeout` set. */
  timeout: number | undefined;
  declare once: ((event: 'close', listener: (hadError: boolean) => void) => this) &
    ((event: 'error', listener: (error: Error) => void) => this) &
    ((event: string | symbol, listener: Parameters<Duplex['on']>[1]) => this);
  /** An HTTP client's own way to `destroy(error)` what it holds: this socket, or TLS on top of it. */
  readonly #failOwner: ((error: Error) => void) | undefined;
  #state: State;
  /** Its events run in the AsyncLocalStorage context of whoever dialed it. */
  #context = NO_CONTEXT;
  /** The write or end in progress. `start` is there while it has not reached a stream. */
  #pending: { bytes: number; callback: Callback; start?: (stream: ByteStream) => void } | undefined;
  /** Of the writes that are over. */
  #sentBytes = 0;
  #idleTimer: NodeJS.Timeout | undefined;
  #ref = true;
  #listenerThrew = false;
  /** Those that were buffered since the owner last read. */
  #bufferedChunks = 0;
  #receivedEof = false;
  #hadError = false;
  #toldOfDrain = false;
  #abandoned = false;
  /** Node's TLS or HTTP/2 runs on it. As on TCP, that then decides when the socket ends and closes. */
  #wrapped = false;
  /** Why the wrapper's writes fail, while what it has to read is whole. */
  #writeError: Error | undefined;

  /** @internal */
  static open(stream: ByteStream, peer: Endpoint, allowHalfOpen = false): TunnelSocket {
    const socket = new TunnelSocket(undefined);
    socket.allowHalfOpen = allowHalfOpen;
    socket.adoptContext();
    socket.#adopt(stream, peer);
    return socket;
  }

  /** @internal */
  static unconnected(dialer: Dialer, failOwner?: (error: Error) => void): TunnelSocket {
    return new TunnelSocket(dialer, failOwner);
  }

  private constructor(dialer: Dialer | undefined, failOwner?: (error: Error) => void) {
    super({ allowHalfOpen: false });
    this.#failOwner = failOwner;
    this.#state = { name: 'unconnected', dialer };
  }

  get connecting(): boolean {
    return this.#state.name === 'connecting';
  }

  /** True before it is connected and, as on a `net.Socket`, once it is destroyed. */
  get pending(): boolean {
    return !('stream' in this.#state);
  }

  /** Its tunnel will be closed, so give it no new work, and close it when you can. The event `draining` says when. */
  get draining(): boolean {
    return this.#toldOfDrain || ('stream' in this.#state && this.#state.stream.draining);
  }

  get readyState(): SocketReadyState {
    if (this.connecting) return 'opening';
    if (this.readable) return this.writable ? 'open' : 'readOnly';
    return this.writable ? 'writeOnly' : 'closed';
  }

  /** `IPv4` or `IPv6` if `remoteAddress` is an IP address. */
  get remoteFamily(): string | undefined {
    const version = isIP(this.remoteAddress ?? '');
    return version === 0 ? undefined : `IPv${version}`;
  }

  /** Always empty: the SSH host chooses among the addresses of a name. */
  get autoSelectFamilyAttemptedAddresses(): string[] {
    return [];
  }

  /** The same as `writableLength`. */
  get bufferSize(): number {
    return this.writableLength;
  }

  /** As on a `net.Socket`, it includes the writes that are still queued. */
  get bytesWritten(): number {
    return this.#sentBytes + (this.destroyed ? 0 : this.writableLength);
  }

  /** Always empty, as for a unix socket: the SSH host does not tell its own end of the connection. */
  address(): Partial<AddressInfo> {
    return {};
  }

  connect(port: number, host?: string, onConnect?: () => void): this;
  connect(portPathOrOptions: number | string | SocketConnectOptions, onConnect?: () => void): this;
  connect(first: number | string | SocketConnectOptions, second?: unknown, third?: unknown): this {
    const dialer = this.#state.name === 'unconnected' ? this.#state.dialer : undefined;
    if (!dialer) throw configError('connect works once, on a socket from createSocket');
    const options = connectOptions(first, typeof second === 'string' ? second : undefined);
    const onConnect = third ?? second;
    if (typeof onConnect === 'function') this.once('connect', onConnect as () => void);

    this.adoptContext();
    const dial = new AbortController();
    this.#state = { name: 'connecting', dial };
    const { signal, timeout } = options;
    if (timeout !== undefined) this.setTimeout(timeout);
    const abort = (): void => void this.destroy(asError(signal?.reason));
    if (signal?.aborted) abort();
    else if (signal) this.once('close', onAbort(signal, abort));
    this.#dial(dialer, options, dial.signal).catch((error: unknown) => this.#destroyWith(asError(error)));
    return this;
  }

  override on(event: 'close', listener: (hadError: boolean) => void): this;
  override on(event: 'error', listener: (error: Error) => void): this;
  override on(event: string | symbol, listener: Parameters<Duplex['on']>[1]): this;
  override on(event: string | symbol, listener: Parameters<Duplex['on']>[1]): this {
    // Node's TLS and HTTP/2 wrap a socket that has no system handle, and do not tell it. All that shows is the
    // wrapper's listener, which passes each chunk to a handle of its own.
    if (event === 'data' && String(listener).includes('this._handle.readBuffer(')) {
      this.#wrapped = true;
      // Node destroys a TLS socket, unread bytes and all, as soon as the one under it closes.
      (this as unknown as { _readableState: { autoDestroy: boolean } })._readableState.autoDestroy = false;
    }
    return super.on(event, listener);
  }

  /** Emits `timeout` after this long without traffic, and closes nothing. 0 turns it off. */
  setTimeout(ms: number, onTimeout?: () => void): this {
    this.timeout = Math.min(checkNumber('timeout', ms, 0, Infinity), MAX_TIMER_MS);
    clearTimeout(this.#idleTimer);
    const armed = ms > 0 && !this.destroyed;
    this.#idleTimer = armed ? setTimeout(() => this.emit('timeout'), this.timeout).unref() : undefined;
    if (onTimeout && armed) this.once('timeout', onTimeout);
    else if (onTimeout) this.off('timeout', onTimeout);
    return this;
  }

  /** Does nothing: a tunnel never delays a write. */
  setNoDelay(noDelay?: boolean): this;
  setNoDelay(): this {
    return this;
  }

  /** Does nothing: the tunnel has a keepalive of its own. */
  setKeepAlive(enable?: boolean | object, initialDelayMs?: number, intervalMs?: number, count?: number): this;
  setKeepAlive(): this {
    return this;
  }

  /** Does nothing: the sockets of a tunnel share its packets. */
  setTypeOfService(tos: number): this;
  setTypeOfService(): this {
    return this;
  }

  /** Always 0. */
  getTypeOfService(): number {
    return 0;
  }

  ref(): this {
    return this.#setRef(true);
  }

  /** A drain does not wait for this socket. */
  unref(): this {
    return this.#setRef(false);
  }

  /** Closes it once all that was written has been sent. */
  destroySoon(): void {
    if (this.writable) this.end();
    if (this.writableFinished) this.destroy();
    else this.once('finish', () => this.destroy());
  }

  /** Destroys it, once it is connected. SSH cannot ask for a TCP reset, so the target sees an ordinary close. */
  resetAndDestroy(): this {
    if (this.connecting) return this.once('connect', () => this.destroy());
    if (this.#state.name !== 'unconnected') return this.destroy();
    return this.destroy(
      new TunnelError('closed', 'the socket is not connected', { code: 'ERR_SOCKET_CLOSED' }),
    );
  }

  /**
   * Its events run in the current context from now on.
   * @internal
   */
  adoptContext(): void {
    this.#context = currentContext();
  }

  /**
   * Once it is destroyed, what was written to it need not arrive.
   * @internal
   */
  abandon(): void {
    this.#abandoned = true;
  }

  /**
   * Whether its tunnel can be trusted with another request.
   * @internal
   */
  confirmAlive(): boolean | Promise<boolean> {
    return this.#state.name === 'open' && !this.draining && this.#state.stream.confirmAlive();
  }

  /**
   * A stream's own `close` lacks `hadError`.
   * Node emits a buffered chunk from a tick of its own, where a listener's exception would end the process.
   * @internal
   */
  override emit(event: string | symbol, ...args: unknown[]): boolean {
    if (event === 'close' && args.length === 0) return super.emit(event, this.#hadError);
    if (event === 'end' && this.#wrapped && this.isPaused()) {
      // A system handle that is not read reports no EOF. HTTP/2 relies on that, and would drop unread responses.
      this.once('resume', () => this.emit('end'));
      return true;
    }
    if (event !== 'data') return super.emit(event, ...args);
    // Other listeners have missed a chunk, and must not get those after it.
    if (this.#listenerThrew) return false;
    try {
      return super.emit(event, ...args);
    } catch (thrown) {
      this.#listenerThrew = true;
      this.#destroyWith(asError(thrown));
      return true;
    }
  }

  /**
   * Once the target's EOF has closed the socket, a write is a broken pipe and no mistake of the caller's.
   * Node's wrapper hears of a broken pipe by its callback alone, as from the system. TLS then fails if the write held
   * data, and ignores it if that was only its goodbye.
   * @internal
   */
  override write(chunk: unknown, encoding?: BufferEncoding | Callback, callback?: Callback): boolean {
    const done = typeof encoding === 'function' ? encoding : callback;
    if (this.writableEnded && (this.#wrapped || (this.readableEnded && !this.allowHalfOpen))) {
      const error = writeAfterEofError(this.via);
      if (typeof done === 'function') process.nextTick(done, error);
      if (!this.#wrapped) this.destroy(error);
      return false;
    }
    if (this.#wrapped && typeof encoding === 'function')
      return super.write(chunk, (error) => encoding(error ?? this.#writeError));
    return super.write(chunk, encoding as BufferEncoding, callback);
  }

  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- Node's types say the same.
  override read(size?: number): any {
    // Node reads 0 bytes to fill the buffer of a stream that nobody reads.
    if (size !== 0) {
      const wasFull = this.#bufferedChunks >= MAX_BUFFERED_CHUNKS;
      this.#bufferedChunks = 0;
      if (wasFull) process.nextTick(() => this._read());
    }
    return super.read(size);
  }

  /** @internal */
  override _read(): void {
    if ('stream' in this.#state && this.#bufferedChunks < MAX_BUFFERED_CHUNKS) this.#state.stream.resume();
  }

  /** @internal */
  override _write(chunk: Buffer, _encoding: string, callback: Callback): void {
    this.#begin(chunk.length, callback, (stream) => stream.write(chunk, this.#complete));
  }

  /** @internal */
  override _writev(writes: { chunk: Buffer }[], callback: Callback): void {
    const chunks = writes.map(({ chunk }) => chunk);
    const bytes = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    this.#begin(bytes, callback, (stream) => writeAll(stream, chunks, () => this.#touch(), this.#complete));
  }

  /** @internal */
  override _final(callback: Callback): void {
    this.#begin(0, callback, (stream) => stream.end(this.#complete));
  }

  /** @internal */
  override _destroy(error: Error | null, callback: Callback): void {
    const state = this.#state;
    this.#state = { name: 'closed' };
    this.#hadError = Boolean(error);
    clearTimeout(this.#idleTimer);
    if (state.name === 'connecting') state.dial.abort(error ?? undefined);
    if ('stream' in state) state.stream.close(this.#abandoned);
    const pending = this.#takePending();
    callback(error);
    if (pending) process.nextTick(pending.callback, error ?? droppedWriteError(this.via));
  }

  async #dial(
    dialer: Dialer,
    { path, host, port }: SocketConnectOptions,
    signal: AbortSignal,
  ): Promise<void> {
    const to = parseAddress(
      'the target',
      path ? { path } : { host: host || 'localhost', port: Number(port) },
    );
    // The SSH host resolves a name, and does not say when or to what. Clients such as got wait for `lookup` to stop one
    // deadline and start the next, so it comes as soon as they can listen, and before `connect`.
    let name = 'host' in to && !isIP(to.host) ? to.host : undefined;
    const announceLookup = (): void => {
      if (name && this.connecting) this.#guard(() => this.emit('lookup', null, name, null, name));
      name = undefined;
    };
    if (name) setImmediate(announceLookup);
    const dialed = await dialStream(dialer, to, { signal, allowHalfOpen: true }).catch((error: unknown) => {
      throw connectError(error, to, signal);
    });
    announceLookup();
    if (this.destroyed) {
      dialed.destroy();
      return;
    }
    this.#adopt(new DuplexStream(dialed), to);
    const announce = (): void => ['connect', 'ready'].forEach((event) => this.emit(event));
    // An HTTP client runs its caller's code on `connect`, and an exception there is no failed dial.
    if (this.#failOwner) process.nextTick(() => this.destroyed || announce());
    else announce();
  }

  #adopt(stream: ByteStream, peer: Endpoint): void {
    this.#state = { name: 'open', stream };
    this.via = stream.via;
    this.remoteAddress = 'host' in peer ? peer.host : undefined;
    this.remotePort = 'port' in peer ? peer.port : undefined;
    this.#touch();
    if (!this.#ref) stream.setRef(false);
    stream.attach({
      data: (chunk) => {
        this.bytesRead += chunk.length;
        this.#touch();
        if (this.readableLength > 0) this.#bufferedChunks++;
        return (this.#guard(() => this.push(chunk)) ?? false) && this.#bufferedChunks < MAX_BUFFERED_CHUNKS;
      },
      eof: () =>
        this.#guard(() => {
          this.#receivedEof = true;
          // TLS has copied the owner's choice, and applies it once its own reader has reached the end.
          if (this.#wrapped) this.allowHalfOpen = true;
          this.push(null);
          // As on a net.Socket, `end` comes even if nobody reads, but not before the owner could listen.
          if (!this.readableFlowing) setImmediate(() => void this.read(0));
        }),
      progress: () => this.#touch(),
      writtenBytes: () => this.bytesWritten + (this.bytesAbove?.() ?? 0),
      failAfterEnd: (error) => {
        if (this.readableEnded) this.#guard(() => this.#fail(error));
        else this.once('end', () => this.#fail(error));
      },
      fail: (error) => this.#guard(() => this.#fail(error)),
      news: (news) => this.#tell(news),
    });
    if (stream.draining) this.#tell('draining');
    this.#pending?.start?.(stream);
  }

  /** A tick later, so that no listener runs while a pool is halfway through a change. */
  #tell(news: TunnelNews): void {
    if (news === 'draining' && this.#toldOfDrain) return;
    this.#toldOfDrain ||= news === 'draining';
    process.nextTick(() => this.destroyed || this.#guard(() => this.emit(news)));
  }

  #begin(bytes: number, callback: Callback, start: (stream: ByteStream) => void): void {
    const state = this.#state;
    this.#pending = state.name === 'open' ? { bytes, callback } : { bytes, callback, start };
    if (state.name === 'open') start(state.stream);
  }

  #takePending(): { callback: Callback } | undefined {
    const pending = this.#pending;
    this.#pending = undefined;
    this.#sentBytes += pending?.bytes ?? 0;
    return pending;
  }

  readonly #complete = (): void => {
    const pending = this.#takePending();
    this.#touch();
    if (pending) this.#guard(pending.callback);
  };

  #touch(): void {
    const timer = this.#idleTimer;
    // A timer that has fired takes the context in which it is started again.
    if (timer) this.#context.runInAsyncScope(() => timer.refresh());
  }

  #fail(failure: Error): void {
    if (this.#state.name !== 'open') return;
    const error = streamError(failure, this.#pending ? 'write' : 'read', this.#receivedEof);
    if (this.#receivedEof && this.#wrapped && this.#pending?.bytes) this.#writeError = error;
    // After the EOF every byte of a response is here, so an HTTP client only needs to hear of a write that fails.
    if (this.#writeError || (this.#receivedEof && this.#failOwner && !this.#pending?.bytes)) {
      this.#complete();
      return;
    }
    this.#state = { name: 'failing', stream: this.#state.stream };
    if (this.#failOwner) {
      this.#destroyWith(error);
      return;
    }
    // The owner closed the pool, and an idle socket that nobody watches must not turn that into a crash.
    if (error instanceof TunnelError && error.reason === 'closed') this.on('error', ignore);
    // The promise of its dial may have resolved in this very tick.
    setImmediate(() => this.destroy(error));
  }

  #destroyWith(error: Error): void {
    if (this.destroyed) return;
    this.#failOwner?.(error);
    this.destroy(this.#failOwner ? undefined : error);
  }

  /** The owner's listeners run while the connection handles a packet, where a throw would take down the whole tunnel. */
  #guard<T>(work: () => T): T | undefined {
    try {
      return this.#context.runInAsyncScope(work);
    } catch (thrown) {
      this.#context.runInAsyncScope(() => this.#destroyWith(asError(thrown)));
      return undefined;
    }
  }

  #setRef(ref: boolean): this {
    this.#ref = ref;
    if ('stream' in this.#state) this.#state.stream.setRef(ref);
    return this;
  }
}

/** A socket that is not yet connected, like `new net.Socket()`, for clients that call `connect` themselves. */
export function createSocket(dialer: Dialer): TunnelSocket {
  return TunnelSocket.unconnected(checkDialer('dialer', dialer));
}
