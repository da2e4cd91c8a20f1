import type { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import { MAX_TIMER_MS } from '../core/check.js';
import { afterWallTime } from '../core/time/clock.js';
import { TunnelError } from '../core/errors.js';
import type { OnError } from './client-errors.js';
import { cut, MAX_RESET_DELAY_MS } from './reset.js';

/** The sockets of one listener, which its `close` drains and then cuts. */
export class OpenSockets {
  readonly #sockets = new Set<Duplex>();
  readonly #drainOver = new AbortController();
  readonly #onEmpty = new Set<() => void>();

  /** Aborts just before the cut, so that a request that still waits can be answered. */
  get signal(): AbortSignal {
    return this.#drainOver.signal;
  }

  /** What `close` cuts is no failure to report. */
  untilCut(onError: OnError): OnError {
    return (error) => {
      if (!this.signal.aborted) onError(error);
    };
  }

  add(socket: Duplex): void {
    // A failure is acted on when the socket closes.
    socket.on('error', ignore);
    if (socket.destroyed) return;
    this.#sockets.add(socket);
    socket.once('close', () => this.delete(socket));
  }

  delete(socket: Duplex): void {
    if (!this.#sockets.delete(socket) || this.#sockets.size > 0) return;
    for (const callback of this.#onEmpty) callback();
  }

  /** Of several drains, the one that ends first ends them all. */
  drain(drainMs: number): Promise<void> {
    if (this.#sockets.size === 0) return Promise.resolve();
    return new Promise((resolve) => {
      const done = (): void => {
        cancelDrain();
        cancelWait();
        this.#onEmpty.delete(done);
        resolve();
      };
      const cancelDrain = afterWallTime(drainMs, () => this.#cutAll());
      // A caller's own kind of stream may never say that it has closed.
      const cancelWait = afterWallTime(Math.min(drainMs + 2 * MAX_RESET_DELAY_MS, MAX_TIMER_MS), done);
      this.#onEmpty.add(done);
    });
  }

  #cutAll(): void {
    this.#drainOver.abort(new TunnelError('closed', 'the listener was closed'));
    setImmediate(() => {
      for (const socket of this.#sockets) cut(socket);
    });
  }
}
