import { Duplex } from 'node:stream';
import { backgroundTimer, type Cancel } from '../core/time/clock.js';

// keeper.py describes the frames.
const HEADER_BYTES = 12;
const END = 0xffff_ffff;
const STAY = 0xffff_fffe;
const FRAME_BYTES = 256 * 1024;
/** The keeper hears our count at least this often in a download, and this soon after its last byte. */
const ACK_BYTES = 256 * 1024;
const ACK_MS = 100;
/** Nothing more is sent while this much is unacknowledged. Each frame counts for some bytes beside its own. */
const MAX_KEPT_BYTES = 16 * 1024 * 1024;
const BYTES_PER_FRAME = 256;

/** The stdin and stdout of the command that leads to the keeper. */
export interface Link {
  /** One at a time. */
  write(frame: Buffer, done: () => void): void;
  /** The keeper may send this many more bytes. */
  consumed(bytes: number): void;
}

interface Attached {
  link: Link;
  /** The keeper's first frame says where we go on from. */
  synced: boolean;
  writing: boolean;
  header: Buffer;
  payloadLeft: number;
  /** Taken from the link while our reader wanted no more. */
  heldBytes: number;
}

/**
 * A byte stream to the host's sshd that outlives its links. It keeps what the keeper has not acknowledged, and sends that
 * again on the next link. It reads one link at most, so `received` always tells a new one where to begin.
 */
export class ResumableStream extends Duplex {
  received = 0;
  #attached: Attached | undefined;
  /** The bytes from `#acknowledged` to `#sent`, and those after them. */
  #kept: Buffer[] = [];
  #unsent: Buffer[] = [];
  #acknowledged = 0;
  #sent = 0;
  /** The count in our latest frame, and whether a frame is due even if it is empty. */
  #told = 0;
  #owesFrame = false;
  #cancelAck: Cancel | undefined;
  #written: (() => void) | undefined;
  #end: 'no' | 'due' | 'sent' = 'no';
  #owesStay = false;
  #pumping = false;

  /** Takes the place of any other. Returns what to call with the link's bytes, which it borrows. */
  attach(link: Link): (chunk: Buffer) => void {
    const attached = {
      link,
      synced: false,
      writing: false,
      header: Buffer.alloc(0),
      payloadLeft: 0,
      heldBytes: 0,
    };
    this.#attached = attached;
    // The old link may have lost it.
    if (this.#end === 'sent') this.#end = 'due';
    return (chunk) => this.#take(attached, chunk);
  }

  detach(): void {
    this.#attached = undefined;
  }

  /** Until it hears this, or has had a second link, the keeper goes with its first. */
  askToStay(): void {
    this.#owesStay = true;
    this.#pump();
  }

  /** Sends a frame soon, so that the keeper knows that we are there, and a dead link shows. */
  acknowledge(): void {
    this.#owesFrame = true;
    this.#pump();
  }

  override _read(): void {
    const attached = this.#attached;
    if (!attached?.heldBytes) return;
    attached.link.consumed(attached.heldBytes);
    attached.heldBytes = 0;
  }

  override _writev(writes: { chunk: Buffer }[], callback: () => void): void {
    for (const { chunk } of writes) this.#unsent.push(chunk);
    this.#written = callback;
    this.#pump();
  }

  override _final(callback: () => void): void {
    if (this.#end === 'no') this.#end = 'due';
    this.#pump();
    callback();
  }

  /** The keeper is told to go, if it still can be. */
  override _destroy(error: Error | null, callback: (error: Error | null) => void): void {
    this.#cancelAck?.();
    this.#kept = [];
    this.#unsent = [];
    this._final(() => callback(error));
  }

  #take(attached: Attached, chunk: Buffer): void {
    let wanted = true;
    for (let at = 0; at < chunk.length && this.#attached === attached && !this.destroyed;) {
      const piece = chunk.subarray(at, at + (attached.payloadLeft || HEADER_BYTES - attached.header.length));
      at += piece.length;
      if (attached.payloadLeft > 0) {
        attached.payloadLeft -= piece.length;
        this.received += piece.length;
        wanted = this.push(Buffer.from(piece));
      } else {
        attached.header = Buffer.concat([attached.header, piece]);
        if (attached.header.length === HEADER_BYTES) this.#onHeader(attached);
      }
    }
    attached.heldBytes += chunk.length;
    if (wanted && this.readableLength < this.readableHighWaterMark) this._read();
    if (this.received - this.#told >= ACK_BYTES) this.#owesFrame = true;
    this.#pump();
    if (this.received === this.#told || this.destroyed) return;
    this.#cancelAck ??= backgroundTimer(ACK_MS, () => {
      this.#cancelAck = undefined;
      this.acknowledge();
    });
  }

  #onHeader(attached: Attached): void {
    const [count, length] = [Number(attached.header.readBigUInt64BE()), attached.header.readUInt32BE(8)];
    attached.header = Buffer.alloc(0);
    if (count < this.#acknowledged || count > this.#sent) {
      this.destroy(new Error('the keeper on the host has lost count of the stream'));
      return;
    }
    takeBytes(this.#kept, count - this.#acknowledged);
    this.#acknowledged = count;
    if (!attached.synced) {
      attached.synced = true;
      this.#unsent = [...this.#kept.splice(0), ...this.#unsent];
      this.#sent = count;
    }
    if (length === END) this.push(null);
    else if (length !== STAY) attached.payloadLeft = length;
  }

  #pump(): void {
    if (this.#pumping) return;
    this.#pumping = true;
    while (this.#attached && !this.#attached.writing) {
      const attached = this.#attached;
      const frame = this.#nextFrame(attached);
      if (!frame) break;
      attached.writing = true;
      attached.link.write(frame, () => {
        attached.writing = false;
        this.#pump();
      });
    }
    this.#pumping = false;
    const written = this.#written;
    if (!written || this.#unsent.length > 0) return;
    this.#written = undefined;
    written();
  }

  #nextFrame({ synced }: Attached): Buffer | undefined {
    if (this.#end === 'sent' || (!synced && !this.destroyed)) return undefined;
    if (this.#owesStay) {
      this.#owesStay = false;
      return this.#frame([], STAY);
    }
    const keptBytes = this.#sent - this.#acknowledged + this.#kept.length * BYTES_PER_FRAME;
    const ends = this.#end === 'due' && this.#unsent.length === 0;
    const pieces = takeBytes(this.#unsent, keptBytes < MAX_KEPT_BYTES ? FRAME_BYTES - HEADER_BYTES : 0);
    if (pieces.length === 0 && !ends && !this.#owesFrame) return undefined;
    if (ends) this.#end = 'sent';
    return this.#frame(pieces, ends ? END : undefined);
  }

  #frame(pieces: Buffer[], mark?: number): Buffer {
    const frame = Buffer.concat([Buffer.alloc(HEADER_BYTES), ...pieces]);
    const payload = frame.subarray(HEADER_BYTES);
    frame.writeBigUInt64BE(BigInt((this.#told = this.received)));
    frame.writeUInt32BE(mark ?? payload.length, 8);
    if (payload.length > 0) this.#kept.push(payload);
    this.#sent += payload.length;
    this.#owesFrame = false;
    return frame;
  }
}

/** Removes up to this many bytes from the front of a list, and gives them. */
function takeBytes(chunks: Buffer[], bytes: number): Buffer[] {
  let whole = 0;
  for (let next; (next = chunks[whole]) && next.length <= bytes; whole++) bytes -= next.length;
  const taken = chunks.splice(0, whole);
  const [first] = chunks;
  if (first && bytes > 0) {
    taken.push(first.subarray(0, bytes));
    chunks[0] = first.subarray(bytes);
  }
  return taken;
}
