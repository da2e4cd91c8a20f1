import type { Duplex } from 'node:stream';
import { asError } from '../../core/errors.js';
import type { Pacer } from '../../core/time/pacer.js';
import { RecentBytes } from '../../core/time/recent-bytes.js';

/** A read this large is part of a download. */
const BULK_READ_BYTES = 16 * 1024;
/** From 100 MiB/s on, reads are gathered for a millisecond each. */
const RATE_MS = 20;
const FAST_BYTES = 2 * 1024 * 1024;

export interface ReaderEvents {
  data(chunk: Buffer): void;
  closed(error?: Error): void;
}

/** The reading side of a connection's byte stream: it decides when to read, and keeps the events in order. */
export class TransportReader {
  /** Whether the latest read was part of a download. */
  bulk = false;
  readonly #transport: Duplex;
  readonly #pacer: Pacer;
  readonly #recent = new RecentBytes(RATE_MS);
  #paced = true;
  #stepsWaiting = 0;
  #gathering = false;
  #holds = 0;

  constructor(transport: Duplex, pacer: Pacer, events: ReaderEvents) {
    this.#transport = transport;
    this.#pacer = pacer;
    transport.on('data', (chunk: Buffer) => {
      this.bulk = chunk.length >= BULK_READ_BYTES;
      if (this.bulk && this.#recent.add(chunk.length) >= FAST_BYTES) this.#gather();
      this.#inOrder(() => events.data(chunk));
    });
    transport.on('error', (error) => this.#inOrder(() => events.closed(asError(error))));
    for (const event of ['end', 'close']) transport.on(event, () => this.#inOrder(() => events.closed()));
    if (transport.destroyed || transport.readableEnded) {
      queueMicrotask(() => events.closed(transport.errored ?? undefined));
    }
    transport.resume();
  }

  /** From now on, reads no longer share the time that is set aside for handshakes. */
  stopPacing(): void {
    this.#paced = false;
  }

  #inOrder(work: () => void): void {
    if (!this.#paced && this.#stepsWaiting === 0) {
      work();
      return;
    }
    this.#stepsWaiting++;
    const release = this.#hold();
    this.#pacer.step(() => {
      work();
      this.#stepsWaiting--;
      release();
    });
  }

  /** In a fast download, waking for each packet costs both ends more than its cipher does. */
  #gather(): void {
    if (this.#gathering) return;
    this.#gathering = true;
    // Only once this turn has read all that there is.
    setImmediate(() => {
      const release = this.#hold();
      setTimeout(() => {
        this.#gathering = false;
        release();
      }, 1);
    });
  }

  #hold(): () => void {
    if (this.#holds++ === 0) this.#transport.pause();
    return () => {
      if (--this.#holds === 0) this.#transport.resume();
    };
  }
}
