// A process that stands in for a long or slow link: it relays TCP after a delay, at a rate, through a bounded queue.
import { connect } from 'node:net';
import type { OnReadOpts, Socket } from 'node:net';
import { serve } from './serve.js';
import { createBufferServer, ignore, listen, LOOPBACK } from './sockets.js';

export interface LinkShape {
  roundTripMs: number;
  megabits: number;
  /** How much may wait at the bottleneck, in time at the link's rate. */
  queueMs: number;
}

/** One direction of a link. All connections share its rate and its queue. */
interface Wire {
  delayMs: number;
  bytesPerMs: number;
  queueMs: number;
  freeAt: number;
}

/** Reads land in a slab one after another and are written from there, so no byte is copied. */
interface Slab {
  memory: Buffer;
  used: number;
  unwritten: number;
}

const SLAB_BYTES = 1024 * 1024;
const spareSlabs: Buffer[] = [];
const newSlab = (): Slab => ({
  memory: spareSlabs.pop() ?? Buffer.allocUnsafeSlow(SLAB_BYTES),
  used: 0,
  unwritten: 0,
});

/** One direction of one connection. */
class Flow {
  from?: Socket;
  to?: Socket;
  readonly #wire: Wire;
  readonly #opensAt: number;
  readonly #readBytes: number;
  readonly #queue: { dueAt: number; slab: Slab; bytes: Buffer | 'eof' }[] = [];
  #slab = newSlab();
  #heldBytes = 0;
  #paused = false;
  #timer?: NodeJS.Timeout;

  constructor(wire: Wire, opensAt: number) {
    this.#wire = wire;
    this.#opensAt = opensAt;
    // About a millisecond of the link at a time, so that a slow link delivers evenly.
    this.#readBytes = Math.min(256 * 1024, Math.ceil(wire.bytesPerMs));
  }

  readonly onread: OnReadOpts = {
    buffer: () => {
      if (this.#slab.used + this.#readBytes > SLAB_BYTES) {
        const full = this.#slab;
        this.#slab = newSlab();
        this.#release(full, 0);
      }
      return this.#slab.memory.subarray(this.#slab.used, this.#slab.used + this.#readBytes);
    },
    callback: (length) => {
      const slab = this.#slab;
      const bytes = slab.memory.subarray(slab.used, (slab.used += length));
      slab.unwritten += length;
      this.#heldBytes += length;
      this.#send(bytes, length);
      this.#paused = this.#isFull();
      return !this.#paused;
    },
  };

  end(): void {
    this.#send('eof', 0);
  }

  #send(bytes: Buffer | 'eof', length: number): void {
    const wire = this.#wire;
    const now = performance.now();
    wire.freeAt = Math.max(wire.freeAt, now) + length / wire.bytesPerMs;
    this.#queue.push({ dueAt: Math.max(wire.freeAt, this.#opensAt) + wire.delayMs, slab: this.#slab, bytes });
    this.#timer ??= setTimeout(this.#deliver, 1);
  }

  #isFull(): boolean {
    const { freeAt, queueMs, delayMs, bytesPerMs } = this.#wire;
    return freeAt - performance.now() > queueMs || this.#heldBytes > (delayMs + queueMs) * bytesPerMs;
  }

  #release(slab: Slab, length: number): void {
    slab.unwritten -= length;
    this.#heldBytes -= length;
    if (slab.unwritten === 0 && slab !== this.#slab) spareSlabs.push(slab.memory);
  }

  readonly #deliver = (): void => {
    const { to } = this;
    const now = performance.now();
    this.#timer = undefined;
    if (to?.destroyed) return void this.from?.destroy();
    to?.cork();
    for (let next = this.#queue[0]; to && next && next.dueAt <= now; next = this.#queue[0]) {
      const { slab, bytes } = next;
      this.#queue.shift();
      if (bytes === 'eof') to.end();
      else to.write(bytes, () => this.#release(slab, bytes.length));
    }
    to?.uncork();
    if (this.#paused && !this.#isFull()) {
      this.#paused = false;
      this.from?.resume();
    }
    const dueAt = this.#paused ? now : this.#queue[0]?.dueAt;
    if (dueAt !== undefined) this.#timer ??= setTimeout(this.#deliver, Math.max(1, dueAt - now));
  };
}

const sockets = new Set<Socket>();

function attach(socket: Socket, reads: Flow, writes: Flow): void {
  reads.from = writes.to = socket;
  sockets.add(socket);
  socket.on('end', () => reads.end());
  socket.on('error', ignore);
  socket.on('close', (failed) => {
    sockets.delete(socket);
    if (failed) reads.to?.destroy();
  });
  socket.resume();
}

const api = {
  /** Gives a port that leads to `port` over a link of this shape. */
  open(port: number, { roundTripMs, megabits, queueMs }: LinkShape): Promise<number> {
    const wire = (): Wire => ({ delayMs: roundTripMs / 2, bytesPerMs: megabits * 125, queueMs, freeAt: 0 });
    // Memory that is first touched in mid-sample would slow the link just as a download ramps up.
    const inFlightBytes = (roundTripMs / 2 + queueMs) * megabits * 125;
    while ((spareSlabs.length - 8) * SLAB_BYTES < inFlightBytes) spareSlabs.push(Buffer.alloc(SLAB_BYTES, 1));
    const [upWire, downWire] = [wire(), wire()];
    return listen(
      createBufferServer((adopt) => {
        // As in TCP's handshake, the client may send after one round trip, and the server accepts half of one later.
        const up = new Flow(upWire, performance.now() + roundTripMs);
        const down = new Flow(downWire, 0);
        attach(adopt(up.onread), up, down);
        setTimeout(() => {
          const options = { host: LOOPBACK, port, noDelay: true, allowHalfOpen: true, onread: down.onread };
          attach(connect(options), down, up);
        }, roundTripMs * 1.5);
      }),
    );
  },
  reset: (): void => sockets.forEach((socket) => socket.destroy()),
};

export type Link = typeof api;
serve(api);
