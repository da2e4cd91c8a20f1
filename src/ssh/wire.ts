import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { asError } from '../core/errors.js';
import type { Pacer } from '../core/pacer.js';

/** A batch this large is written at once, so that the peer can work on it meanwhile. */
const BATCH_BYTES = 128 * 1024;
/** Below this, one copy costs less than a write of many pieces. */
const JOIN_BYTES = 16 * 1024;
const BULK_READ_BYTES = 16 * 1024;
const LULL_MS = 2;
/** From this rate on (100 MiB/s), reads are gathered for a millisecond each. */
const RATE_MS = 20;
const FAST_BYTES = 2 * 1024 * 1024;
const CONGESTED_BYTES = 256 * 1024;
/** Uploads stop at `CONGESTED_BYTES`. Only a peer that asks for replies and never reads them gets here. */
const MAX_BACKLOG_BYTES = 16 * 1024 * 1024;
/** How long a peer has to answer our goodbye. */
const GOODBYE_MS = 250;

export interface WireEvents {
  data(chunk: Buffer): void;
  drained(): void;
  /** The turn is over and nothing was written in it, although `acknowledge` was called. */
  unacknowledged(): void;
  closed(error?: Error): void;
}

/** The byte stream under a connection. It gathers the writes of each turn of the event loop into one. */
export class Wire {
  readonly #transport: Duplex;
  readonly #events: WireEvents;
  readonly #pacer: Pacer;
  #paced = true;
  #stepsWaiting = 0;
  #batch: Buffer[] = [];
  #batchBytes = 0;
  #turnEnd: NodeJS.Immediate | undefined;
  #owesAcknowledgement = false;
  #lastReadBytes = 0;
  #lull: NodeJS.Timeout | undefined;
  /** About the bytes that were read in the last `RATE_MS`. */
  #recent = { bytes: 0, at: 0 };
  #gathering = false;

  constructor(transport: Duplex, pacer: Pacer, events: WireEvents) {
    this.#transport = transport;
    this.#pacer = pacer;
    this.#events = events;
    transport.on('data', (chunk: Buffer) => {
      this.#lastReadBytes = chunk.length;
      if (this.#paced || this.#stepsWaiting > 0) this.#inTurn(() => events.data(chunk));
      else {
        this.#gather(chunk.length);
        events.data(chunk);
      }
    });
    transport.on('error', (error) => this.#inTurn(() => events.closed(asError(error))));
    for (const event of ['end', 'close']) transport.on(event, () => this.#inTurn(() => events.closed()));
    if (transport.destroyed) queueMicrotask(() => events.closed(transport.errored ?? undefined));
    transport.resume();
  }

  get congested(): boolean {
    return this.#batchBytes + this.#transport.writableLength >= CONGESTED_BYTES;
  }

  /** Whether the kernel has all that was written. Any other stream may keep a buffer after its callback. */
  get flushed(): boolean {
    return (
      this.#batch.length === 0 && this.#transport instanceof Socket && this.#transport.writableLength === 0
    );
  }

  /** From now on, reads no longer share the time that is set aside for handshakes. */
  stopPacing(): void {
    this.#paced = false;
  }

  write(chunk: Buffer): void {
    this.#batch.push(chunk);
    this.#batchBytes += chunk.length;
    if (this.#batchBytes >= BATCH_BYTES) this.#flush();
    else this.#awaitTurnEnd();
  }

  /** Notes that what was just read deserves a prompt TCP acknowledgement, which any write carries. */
  acknowledge(): void {
    this.#owesAcknowledgement = true;
    if (this.#lastReadBytes < BULK_READ_BYTES) this.#awaitTurnEnd();
    // In a download more is sure to follow, or a grant to leave, unless this was its end.
    else
      this.#lull ??= setTimeout(() => {
        this.#lull = undefined;
        if (this.#owesAcknowledgement) this.#awaitTurnEnd();
      }, LULL_MS);
  }

  /** Sends what is left, and gives the peer a moment to hang up. Closing at once could reset that away. */
  async end(): Promise<void> {
    const transport = this.#transport;
    if (transport.writable) {
      this.#flush();
      let timer: NodeJS.Timeout | undefined;
      await new Promise((resolve) => {
        timer = setTimeout(resolve, GOODBYE_MS);
        transport.once('end', resolve).once('close', resolve).end();
      });
      clearTimeout(timer);
    }
    this.destroy();
  }

  destroy(): void {
    this.#batch = [];
    clearTimeout(this.#lull);
    this.#transport.destroy();
  }

  /** In a fast download, waking for each packet costs both ends more than its cipher does. */
  #gather(bytes: number): void {
    if (bytes < BULK_READ_BYTES) return;
    const at = performance.now();
    this.#recent = { bytes: bytes + this.#recent.bytes * Math.exp((this.#recent.at - at) / RATE_MS), at };
    if (this.#gathering || this.#recent.bytes < FAST_BYTES) return;
    this.#gathering = true;
    // Only once this turn has read all that there is.
    setImmediate(() => {
      this.#transport.pause();
      setTimeout(() => {
        this.#gathering = false;
        this.#transport.resume();
      }, 1);
    });
  }

  #inTurn(work: () => void): void {
    if (!this.#paced && this.#stepsWaiting === 0) {
      work();
      return;
    }
    this.#stepsWaiting++;
    this.#transport.pause();
    this.#pacer.step(() => {
      work();
      if (--this.#stepsWaiting === 0) this.#transport.resume();
    });
  }

  #awaitTurnEnd(): void {
    this.#turnEnd ??= setImmediate(() => {
      if (this.#owesAcknowledgement && this.#batch.length === 0) this.#events.unacknowledged();
      this.#turnEnd = undefined;
      this.#flush();
    });
  }

  #flush(): void {
    const transport = this.#transport;
    const join = this.#batch.length > 1 && this.#batchBytes < JOIN_BYTES;
    const chunks = join ? [Buffer.concat(this.#batch, this.#batchBytes)] : this.#batch;
    this.#batch = [];
    this.#batchBytes = 0;
    this.#owesAcknowledgement = false;
    const last = chunks.pop();
    if (!last || !transport.writable) return;
    if (transport.writableLength > MAX_BACKLOG_BYTES) {
      transport.destroy(new Error('the host keeps asking for replies and reads none'));
      return;
    }
    transport.cork();
    for (const chunk of chunks) transport.write(chunk);
    transport.write(last, this.#written);
    transport.uncork();
  }

  readonly #written = (): void => this.#events.drained();
}
