import type { Duplex } from 'node:stream';
import { copyOf } from '../../core/encoding.js';
import { asError } from '../../core/errors.js';
import { Queue } from '../../core/queue.js';
import type { Pacer } from '../../core/time/pacer.js';
import { MSG } from '../messages.js';

/** A small read seldom holds more, and timing it would cost as much as a packet does. */
const UNTIMED_PACKETS = 2;
/** No login takes more packets. A host that sends more must not crowd out the handshakes of others. */
const LOGIN_PACKETS = 64;
/**
 * How much is read ahead of packets that wait for their turn. What stays in the kernel is lost to a reset, and a
 * write of ours draws one from a host that has closed after its last bytes.
 */
const AHEAD_BYTES = 4 * 1024 * 1024;
const AHEAD_BYTES_IN_LOGIN = 64 * 1024;
const BYTES_PER_CHUNK = 256;

/** A packet's payload, or an event of the transport that is yet to be passed on. */
type Input = Buffer | (() => void);

export interface ReaderEvents {
  /** The next chunk, once `nextPacket` has used up the one before. */
  data(chunk: Buffer): void;
  nextPacket(): Buffer | undefined;
  packet(payload: Buffer): void;
  /** The rest of the chunk has to wait for a later turn, and so must be copied. */
  keepRest(): void;
  closed(error?: Error): void;
}

/**
 * The reading side of a connection's byte stream. It decides when to read and when to handle each packet, so that
 * no host holds the event loop, and keeps the events in order. It does nothing before `start`.
 *
 * A chunk is borrowed for the time of its `data` event, since all TCP connections read into one buffer. Whatever has to
 * wait is copied.
 */
export class TransportReader {
  readonly #transport: Duplex;
  readonly #pacer: Pacer;
  readonly #events: ReaderEvents;
  readonly #backlog = new Queue<() => void>();
  /** False before `start`, while input is being handled, and while some waits for a later turn. */
  #idle = false;
  #loginPacketsLeft = LOGIN_PACKETS;
  #aheadBytes = 0;
  #paused = false;

  constructor(transport: Duplex, pacer: Pacer, events: ReaderEvents) {
    this.#transport = transport;
    this.#pacer = pacer;
    this.#events = events;
    transport.pause().on('data', (chunk: Buffer) => {
      this.#noteAhead(chunk.length + BYTES_PER_CHUNK);
      const read = { chunk, waits: true };
      this.#inOrder(() => {
        read.waits = false;
        this.#noteAhead(-read.chunk.length - BYTES_PER_CHUNK);
        events.data(read.chunk);
      });
      if (read.waits) read.chunk = copyOf(chunk);
    });
    transport.on('error', (error) => this.#inOrder(() => events.closed(asError(error))));
    for (const event of ['end', 'close']) transport.on(event, () => this.#inOrder(() => events.closed()));
    if (transport.destroyed || transport.readableEnded) {
      this.#inOrder(() => events.closed(transport.errored ?? undefined));
    }
  }

  start(): void {
    this.#transport.resume();
    this.#work();
  }

  /** From now on, only a rekey shares the time that is set aside for handshakes. */
  stopPacing(): void {
    this.#loginPacketsLeft = 0;
  }

  #inOrder(event: () => void): void {
    this.#backlog.push(event);
    if (this.#idle) this.#work();
  }

  /** Handles `first`, which has had its wait, and then as much as this turn has time for. */
  #work(first?: Input): void {
    let sliceEnd: number | undefined;
    let packets = 0;
    let waits = false;
    this.#idle = false;
    try {
      for (let input = first ?? this.#next(); input; input = this.#next()) {
        const isStep = this.#isStep(input);
        const mayRun = isStep
          ? this.#pacer.mayStep()
          : packets < UNTIMED_PACKETS || performance.now() <= (sliceEnd ??= this.#pacer.sliceEnd());
        if (!mayRun && input !== first) {
          waits = true;
          const goOn = this.#work.bind(this, typeof input === 'function' ? input : copyOf(input));
          this.#events.keepRest();
          if (isStep) this.#pacer.queueStep(goOn, this.#loginPacketsLeft === 0);
          else setImmediate(goOn);
          return;
        }
        if (typeof input !== 'function') packets++;
        this.#handle(input);
      }
    } finally {
      this.#idle = !waits;
    }
  }

  #next(): Input | undefined {
    return this.#events.nextPacket() ?? this.#backlog.shift();
  }

  #isStep(input: Input): boolean {
    if (this.#loginPacketsLeft > 0) return true;
    const type = typeof input === 'function' ? 0 : (input[0] ?? 0);
    return type >= MSG.KEXINIT && type <= MSG.LAST_KEX;
  }

  #handle(input: Input): void {
    if (typeof input === 'function') {
      input();
      return;
    }
    if (this.#loginPacketsLeft > 0) this.#loginPacketsLeft--;
    this.#events.packet(input);
  }

  #noteAhead(bytes: number): void {
    this.#aheadBytes += bytes;
    const limit = this.#loginPacketsLeft > 0 ? AHEAD_BYTES_IN_LOGIN : AHEAD_BYTES;
    const paused = this.#aheadBytes > (this.#paused ? limit / 2 : limit);
    if (paused === this.#paused) return;
    this.#paused = paused;
    if (paused) this.#transport.pause();
    else this.#transport.resume();
  }
}
