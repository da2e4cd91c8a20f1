import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import type { DrainLimit } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { sleep } from '../core/time/deadline.js';
import type { OnError } from './client-errors.js';
import { cut, MAX_RESET_DELAY_MS } from './reset.js';

/** More than the kernels hold between a local writer and us. One that sends more is still writing, and sees its reset. */
const MAX_BACKLOG_BYTES = 16 * 1024 * 1024;
/** As in a tunnel's own drain. */
const STALL_MS = 20_000;
const CHECK_MS = 100;
/** A writer that got this much through between two checks may have more waiting. */
const BURST_BYTES = 64 * 1024;

/**
 * Waits while the far side takes what a local peer has already written. That may have finished and gone, with its last
 * megabytes, and the EOF behind them, still in the kernel. Gives false if it gives up.
 */
async function passBacklog(local: Socket, far: Duplex, signal: AbortSignal): Promise<boolean> {
  const limit = local.bytesRead + MAX_BACKLOG_BYTES;
  for (let stalledMs = 0; stalledMs < STALL_MS;) {
    const [before, wasIdle] = [local.bytesRead, far.writableLength === 0];
    await sleep(CHECK_MS, signal);
    const moved = local.bytesRead - before;
    if (far.destroyed || (wasIdle && far.writableLength === 0 && moved < BURST_BYTES)) return true;
    if (local.bytesRead >= limit) break;
    stalledMs = moved > 0 ? 0 : stalledMs + CHECK_MS;
  }
  return false;
}

/** The sockets of one listener, which its `close` drains and then cuts. */
export class OpenSockets {
  /** Each with the local socket that writes to it, if it is the far side of a stream. */
  readonly #sockets = new Map<Duplex, Socket | undefined>();
  readonly #drainOver = new AbortController();
  readonly #drains = new Set<AbortController>();
  /** Whether bytes that a local peer had written were dropped during a drain. */
  #hasLost = false;
  /** What `close` cuts is no failure to report. */
  readonly report: OnError;

  constructor(onError: OnError) {
    this.report = (error) => this.signal.aborted || onError(error);
  }

  /** Aborts just before the cut, so that a request that still waits can be answered. */
  get signal(): AbortSignal {
    return this.#drainOver.signal;
  }

  add(socket: Duplex, local?: Socket): void {
    socket.on('error', () => {
      // The rest of a failure is acted on when the socket closes.
      if (this.#drains.size > 0 && local?.readableLength) this.#hasLost = true;
    });
    if (socket.destroyed) return;
    this.#sockets.set(socket, local);
    socket.once('close', () => this.delete(socket));
  }

  delete(socket: Duplex): void {
    if (!this.#sockets.delete(socket) || this.#sockets.size > 0) return;
    for (const drain of this.#drains) drain.abort();
  }

  /** Of several drains, the one that ends first ends them all. Each rejects if written bytes were lost. */
  async drain(limit: DrainLimit): Promise<void> {
    if (this.#sockets.size === 0) return;
    const emptied = new AbortController();
    this.#drains.add(emptied);
    await this.#cutAfter(limit, emptied.signal).catch(ignore);
    this.#drains.delete(emptied);
    if (!this.#hasLost) return;
    const message = 'the listener closed before it could pass on all that was written to it';
    throw new TunnelError('lost', message, { phase: 'stream' });
  }

  /** Rejects as soon as no socket is left. */
  async #cutAfter({ ms, patient }: DrainLimit, emptied: AbortSignal): Promise<void> {
    await sleep(ms, emptied);
    if (patient) {
      const passed = await Promise.all(
        [...this.#sockets].flatMap(([far, local]) => (local ? passBacklog(local, far, emptied) : [])),
      );
      if (passed.includes(false)) this.#hasLost = true;
    }
    for (const [socket, local] of this.#sockets) {
      // A client that still waits for its dial counts too.
      if (local ? socket.writableLength : socket instanceof Socket && socket.readableLength)
        this.#hasLost = true;
    }
    this.#drainOver.abort(new TunnelError('closed', 'the listener was closed'));
    setImmediate(() => {
      for (const socket of this.#sockets.keys()) cut(socket);
    });
    // A caller's own kind of stream may never say that it has closed.
    await sleep(2 * MAX_RESET_DELAY_MS, emptied);
  }
}
