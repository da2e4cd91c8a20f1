import type { IncomingHttpHeaders } from 'node:http';
import { type Duplex, Stream } from 'node:stream';
import { errors, type Dispatcher } from 'undici';
import { currentContext } from '../core/context.js';
import { asError } from '../core/errors.js';
import type { Controller, Handler } from './handlers.js';

const MAX_REPLAYS = 2;
const SAFE_METHODS = ['GET', 'HEAD', 'OPTIONS'];

function canBeSentAgain({ method, body }: Dispatcher.DispatchOptions): boolean {
  const isInMemory = !body || typeof body === 'string' || ArrayBuffer.isView(body);
  return isInMemory && SAFE_METHODS.includes(method);
}

/** undici's Client reads the options at once, so a caller may change them afterwards. An attempt may read them much later. */
function snapshotOf(options: Dispatcher.DispatchOptions): Dispatcher.DispatchOptions {
  const { headers, query } = options;
  const copy = { ...options, query: query && { ...query } };
  if (!headers || typeof headers !== 'object') return copy;
  if (Array.isArray(headers)) return { ...copy, headers: [...headers] };
  return {
    ...copy,
    headers: Symbol.iterator in headers ? ([...headers].flat() as string[]) : { ...headers },
  };
}

/**
 * One request, from its dispatch to the end of its response, and the controller that its caller holds. It has several
 * attempts at once only while their tunnels are silent. The first to be answered stays, and the caller hears of no other.
 */
export class Exchange implements Controller {
  readonly options: Dispatcher.DispatchOptions;
  readonly handler: Handler;
  /** The caller's, for the dial and for undici's diagnostics. */
  readonly context = currentContext();
  /** The hosts whose tunnels have failed it. Their other tunnels may be dead too, with nothing to show it yet. */
  readonly suspects = new Set<string | undefined>();
  reason: Error | null = null;
  paused = false;
  readonly #replayable: boolean;
  readonly #place: (attempt: Attempt) => void;
  readonly #attempts = new Set<Attempt>();
  #answered: Attempt | undefined;
  #replays = 0;
  #over = false;

  /** `place` finds a connection for an attempt. */
  constructor(
    options: Dispatcher.DispatchOptions,
    handler: Handler,
    replay: boolean,
    place: (attempt: Attempt) => void,
  ) {
    this.options = snapshotOf(options);
    this.handler = handler;
    this.#replayable = replay && canBeSentAgain(options);
    this.#place = place;
  }

  get aborted(): boolean {
    return this.reason !== null;
  }

  get maySendAgain(): boolean {
    return this.#replayable && !this.#answered;
  }

  get rawHeaders(): Controller['rawHeaders'] {
    return this.#answered?.controller?.rawHeaders;
  }

  get rawTrailers(): Controller['rawTrailers'] {
    return this.#answered?.controller?.rawTrailers;
  }

  /** undici would give the caller its controller only once it has a socket, too late to abort the dial. */
  start(): void {
    const { body } = this.options;
    if (body instanceof Stream) body.on('error', (error: Error) => this.abort(error));
    try {
      this.handler.onRequestStart?.(this, undefined);
      if (!this.#over) this.#addAttempt();
    } catch (thrown) {
      this.abort(asError(thrown));
    }
  }

  pause(): void {
    this.paused = true;
    this.#answered?.controller?.pause();
  }

  resume(): void {
    this.paused = false;
    this.#answered?.controller?.resume();
  }

  abort(reason?: Error): void {
    if (this.#over) return;
    this.#over = true;
    this.reason = reason ?? new errors.RequestAbortedError();
    for (const attempt of this.#attempts) attempt.cancel(this.reason);
    this.handler.onResponseError?.(this, this.reason);
  }

  /** An attempt's tunnel to the host `via` is silent or lost. Makes another attempt, if that is safe. */
  replay(wasSent: boolean, via: string | undefined): boolean {
    if (this.#over || this.#replays === MAX_REPLAYS) return false;
    if (wasSent ? !this.maySendAgain : this.#answered) return false;
    this.suspects.add(via);
    this.#replays++;
    this.#addAttempt();
    return true;
  }

  answered(attempt: Attempt): void {
    if (this.#answered) return;
    this.#answered = attempt;
    if (this.paused) this.pause();
    for (const other of this.#attempts) if (other !== attempt) other.cancel(new errors.RequestAbortedError());
  }

  /** Calls the handler for the last time, unless that throws. */
  complete(tell: (handler: Handler) => void): void {
    this.#over = true;
    try {
      tell(this.handler);
    } catch (thrown) {
      this.handler.onResponseError?.(this, asError(thrown));
    }
  }

  /** For an attempt that has ended with no failure of its own. */
  forget(attempt: Attempt): void {
    this.#attempts.delete(attempt);
  }

  failed(attempt: Attempt, error: Error): void {
    this.#attempts.delete(attempt);
    if (this.#over || (this.#attempts.size > 0 && attempt !== this.#answered)) return;
    this.#over = true;
    this.handler.onResponseError?.(this, error);
  }

  #addAttempt(): void {
    const attempt = new Attempt(this);
    this.#attempts.add(attempt);
    this.#place(attempt);
  }
}

/** One sending of a request: the handler that undici's Client sees. Once it is over, it passes nothing on. */
export class Attempt implements Handler {
  readonly exchange: Exchange;
  /** undici hands it over just before it writes. So without one, the target has had nothing, and the body is unread. */
  controller: Controller | undefined;
  /** Set by whatever holds it: the line, or a connection. */
  onOver: ((upgraded: boolean) => void) | undefined;
  #over = false;
  #replayed = false;

  constructor(exchange: Exchange) {
    this.exchange = exchange;
  }

  /**
   * Its tunnel is silent or lost. If it was sent, it goes on beside its replay, since the tunnel may yet answer. If not, it
   * moves to another connection, as even a POST may.
   */
  replay(via: string | undefined): void {
    if (this.#over || this.#replayed) return;
    this.#replayed = this.exchange.replay(this.controller !== undefined, via);
    if (this.#replayed && !this.controller) this.cancel(new errors.RequestAbortedError());
  }

  fail(error: Error): void {
    if (this.#end()) this.exchange.failed(this, error);
  }

  cancel(reason: Error): void {
    this.exchange.forget(this);
    if (this.#end()) this.controller?.abort(reason);
  }

  onRequestStart(controller: Controller): void {
    // When one request of a pipeline is aborted, undici starts the others again, even a POST that is half answered.
    if (this.controller && !this.exchange.maySendAgain)
      this.fail(new errors.SocketError('the connection closed before the end of the response'));
    this.controller = controller;
    if (this.#over) controller.abort(new errors.RequestAbortedError());
  }

  onBodySent(...chunk: unknown[]): void {
    if (!this.#over && !this.#replayed) this.exchange.handler.onBodySent?.(...chunk);
  }

  onRequestSent(): void {
    if (!this.#over && !this.#replayed) this.exchange.handler.onRequestSent?.();
  }

  onRequestUpgrade(_: Controller, status: number, headers: IncomingHttpHeaders, socket: Duplex): void {
    if (!this.#end(true)) return void socket.destroy();
    this.exchange.answered(this);
    this.exchange.complete((handler) => handler.onRequestUpgrade?.(this.exchange, status, headers, socket));
  }

  onResponseStarted(): void {
    if (!this.#over) this.exchange.handler.onResponseStarted?.();
  }

  onResponseStart(_: Controller, status: number, headers: IncomingHttpHeaders, statusText?: string): void {
    if (this.#over) return;
    this.exchange.answered(this);
    this.exchange.handler.onResponseStart?.(this.exchange, status, headers, statusText);
  }

  onResponseData(_: Controller, chunk: Buffer): void {
    if (!this.#over) this.exchange.handler.onResponseData?.(this.exchange, chunk);
  }

  onResponseEnd(_: Controller, trailers: IncomingHttpHeaders): void {
    if (this.#end()) this.exchange.complete((handler) => handler.onResponseEnd?.(this.exchange, trailers));
  }

  onResponseError(_: Controller, error: Error): void {
    this.fail(error);
  }

  #end(upgraded = false): boolean {
    if (this.#over) return false;
    this.#over = true;
    this.onOver?.(upgraded);
    return true;
  }
}
