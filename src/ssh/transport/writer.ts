import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { copyOf } from '../../core/encoding.js';
import { waitAtMost } from '../../core/time/deadline.js';
import type { Pacer } from '../../core/time/pacer.js';

/** A batch this large is written at once, so that the peer can work on it meanwhile. */
const BATCH_BYTES = 128 * 1024;
/** For pieces below this size on average, one copy costs less than a write of each. */
const SMALL_BYTES = 4 * 1024;
const CONGESTED_BYTES = 256 * 1024;
/** Uploads stop at `CONGESTED_BYTES`. Only a peer that asks for replies and never reads them gets here. */
const MAX_BACKLOG_BYTES = 16 * 1024 * 1024;
/** What a write that waits in the transport holds beside its bytes. */
const BYTES_PER_WRITE = 512;
/** How long a peer has to answer our goodbye. */
const GOODBYE_MS = 250;
/** From this many packets in one turn on, an upload is timed. */
const UNTIMED_PACKETS = 16;
/** One caller at a time writes no more in a turn: the close of one socket, and the open of the next. */
const LONE_PACKETS = 2;

export interface WriterEvents {
  drained(): void;
  /** The turn is over and nothing was written in it, although `acknowledge` was called. */
  unacknowledged(): void;
}

/** The writing side of a connection's byte stream. It joins the writes of each turn of the event loop into one. */
export class TransportWriter {
  readonly #transport: Duplex;
  readonly #pacer: Pacer;
  readonly #events: WriterEvents;
  #batch: Buffer[] = [];
  #batchBytes = 0;
  #turnEnd: NodeJS.Immediate | undefined;
  #turnPackets = 0;
  #lastTurnPackets = 0;
  #waitingWrites = 0;
  #sliceEnd: number | undefined;
  #owesAcknowledgement = false;

  constructor(transport: Duplex, pacer: Pacer, events: WriterEvents) {
    this.#pacer = pacer;
    this.#transport = transport;
    this.#events = events;
  }

  /** A host that reads as fast as we encrypt never fills the transport, so the turn's time counts too. */
  get congested(): boolean {
    if (this.#sliceEnd !== undefined && performance.now() > this.#sliceEnd) return true;
    return this.#batchBytes + this.#transport.writableLength >= CONGESTED_BYTES;
  }

  /** Whether the kernel has all that was written. Any other stream may keep a buffer after its callback. */
  get flushed(): boolean {
    return (
      this.#batch.length === 0 && this.#transport instanceof Socket && this.#transport.writableLength === 0
    );
  }

  write(chunk: Buffer): void {
    this.#batch.push(chunk);
    this.#batchBytes += chunk.length;
    if (++this.#turnPackets === UNTIMED_PACKETS) this.#sliceEnd = this.#pacer.sliceEnd();
    if (this.#batchBytes >= BATCH_BYTES) this.#flush();
    this.#awaitTurnEnd();
  }

  /** Somebody awaits an answer to the last write. It leaves now, unless other writes are likely to join it. */
  flushEarly(): void {
    // Any other stream might bring the answer before its `write` returns.
    if (!(this.#transport instanceof Socket)) return;
    if (Math.max(this.#turnPackets, this.#lastTurnPackets) <= LONE_PACKETS) this.#flush();
  }

  /** Notes that what was just read deserves a prompt TCP acknowledgement, which any write carries. */
  acknowledge(): void {
    this.#owesAcknowledgement = true;
    this.#awaitTurnEnd();
  }

  /** Sends what is left, and gives the peer a moment to hang up. Closing at once could reset that away. */
  async end(): Promise<void> {
    const transport = this.#transport;
    if (transport.writable) {
      this.#flush();
      const hungUp = new Promise((resolve) => transport.once('end', resolve).once('close', resolve).end());
      await waitAtMost(GOODBYE_MS, hungUp);
    }
    this.destroy();
  }

  destroy(): void {
    this.#batch = [];
    this.#transport.destroy();
  }

  #awaitTurnEnd(): void {
    this.#turnEnd ??= setImmediate(() => {
      if (this.#owesAcknowledgement && this.#batch.length === 0) this.#events.unacknowledged();
      const timed = this.#sliceEnd !== undefined;
      this.#turnEnd = this.#sliceEnd = undefined;
      this.#lastTurnPackets = this.#turnPackets;
      this.#turnPackets = 0;
      this.#flush();
      if (timed) this.#events.drained();
    });
  }

  #flush(): void {
    const [transport, batch, bytes] = [this.#transport, this.#batch, this.#batchBytes];
    this.#batch = [];
    this.#batchBytes = 0;
    this.#owesAcknowledgement = false;
    if (!batch[0] || !transport.writable) return;
    if (transport.writableLength + this.#waitingWrites * BYTES_PER_WRITE > MAX_BACKLOG_BYTES) {
      transport.destroy(new Error('the host keeps asking for replies and reads none'));
    } else if (bytes < SMALL_BYTES && transport.writableLength === 0) {
      // One small write to an empty stream holds nobody up, so nobody has to hear of its end.
      transport.write(batch.length > 1 ? Buffer.concat(batch, bytes) : batch[0]);
    } else {
      const pieces = bytes < batch.length * SMALL_BYTES ? [copyOf(...batch)] : batch;
      const last = pieces.pop();
      this.#waitingWrites++;
      transport.cork();
      for (const piece of pieces) transport.write(piece);
      transport.write(last, this.#written);
      transport.uncork();
    }
  }

  readonly #written = (): void => {
    this.#waitingWrites--;
    this.#events.drained();
  };
}
