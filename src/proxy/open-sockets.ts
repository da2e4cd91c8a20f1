import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import type { DrainLimit } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { sleep } from '../core/time/deadline.js';
import type { OnError } from './client-errors.js';
import { cut, MAX_RESET_DELAY_MS } from './reset.js';

/** More than the kernels hold between a client and us. A client that sends more is still writing, and sees its reset. */
const MAX_BACKLOG_BYTES = 16 * 1024 * 1024;
/** As in a tunnel's own drain. */
const STALL_MS = 20_000;
const CHECK_MS = 100;
/** A client that got this much through between two checks may have more waiting. */
const BURST_BYTES = 64 * 1024;

/**
 * Waits while a target takes what its client has already written. The client may have finished and gone, with its last
 * megabytes, and the EOF behind them, still in the kernel.
 */
async function passBacklog(client: Socket, target: Duplex, signal: AbortSignal): Promise<void> {
  const limit = client.bytesRead + MAX_BACKLOG_BYTES;
  for (let stalledMs = 0; stalledMs < STALL_MS && client.bytesRead < limit;) {
    const [before, wasIdle] = [client.bytesRead, target.writableLength === 0];
    await sleep(CHECK_MS, signal);
    const moved = client.bytesRead - before;
    if (target.destroyed || (wasIdle && target.writableLength === 0 && moved < BURST_BYTES)) return;
    stalledMs = moved > 0 ? 0 : stalledMs + CHECK_MS;
  }
}

/** The sockets of one listener, which its `close` drains and then cuts. */
export class OpenSockets {
  /** Each with the local client that writes to it, if it is the target of one. */
  readonly #sockets = new Map<Duplex, Socket | undefined>();
  readonly #drainOver = new AbortController();
  readonly #drains = new Set<AbortController>();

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

  add(socket: Duplex, client?: Socket): void {
    // A failure is acted on when the socket closes.
    socket.on('error', ignore);
    if (socket.destroyed) return;
    this.#sockets.set(socket, client);
    socket.once('close', () => this.delete(socket));
  }

  delete(socket: Duplex): void {
    if (!this.#sockets.delete(socket) || this.#sockets.size > 0) return;
    for (const drain of this.#drains) drain.abort();
  }

  /** Of several drains, the one that ends first ends them all. */
  async drain(limit: DrainLimit): Promise<void> {
    if (this.#sockets.size === 0) return;
    const emptied = new AbortController();
    this.#drains.add(emptied);
    await this.#cutAfter(limit, emptied.signal).catch(ignore);
    this.#drains.delete(emptied);
  }

  /** Rejects as soon as no socket is left. */
  async #cutAfter({ ms, patient }: DrainLimit, emptied: AbortSignal): Promise<void> {
    await sleep(ms, emptied);
    if (patient) {
      await Promise.all(
        [...this.#sockets].flatMap(([target, client]) =>
          client ? passBacklog(client, target, emptied) : [],
        ),
      );
    }
    this.#drainOver.abort(new TunnelError('closed', 'the listener was closed'));
    setImmediate(() => {
      for (const socket of this.#sockets.keys()) cut(socket);
    });
    // A caller's own kind of stream may never say that it has closed.
    await sleep(2 * MAX_RESET_DELAY_MS, emptied);
  }
}
