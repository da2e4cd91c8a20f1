import { randomFillSync } from 'node:crypto';
import type { Cipher } from './contract.js';

export const HEADER_BYTES = 5;
/** A multiple of every cipher's block size, so payloads that differ by this much get the same padding. */
const BLOCK_BYTES = 16;
const KEPT_PACKETS = 16;

/** Each byte is used once, by whichever tunnel needs it. */
const random = Buffer.allocUnsafeSlow(8192);
let used = random.length;

/**
 * Makes the empty packets of one cipher, in that cipher's own layout, which it learns from the first of each size. ssh2
 * would ask the system for each packet's padding, which is a fifth of the CPU time of a dial.
 */
export class PacketMaker {
  readonly cipher: Cipher;
  /** `tailBytes` is the padding, and any room for the MAC. */
  readonly #layouts: ({ paddingBytes: number; tailBytes: number } | undefined)[] = [];
  /** Weak, so that a tunnel which has stopped uploading keeps none. */
  #stock: WeakRef<Buffer[]> | undefined;
  #inUse = 0;

  constructor(cipher: Cipher) {
    this.cipher = cipher;
  }

  /** `spare` is an earlier packet for a payload of the same size, to use again. */
  make(payloadBytes: number, spare?: Buffer): Buffer {
    const paddingAt = HEADER_BYTES + payloadBytes;
    const layout = this.#layouts[payloadBytes % BLOCK_BYTES];
    if (!layout) {
      const first = this.cipher.allocPacket(payloadBytes);
      const tailBytes = first.length - paddingAt;
      this.#layouts[payloadBytes % BLOCK_BYTES] = { paddingBytes: first.readUInt8(4), tailBytes };
      return first;
    }
    const { paddingBytes, tailBytes } = layout;
    const packet = spare ?? Buffer.allocUnsafe(paddingAt + tailBytes);
    packet.writeUInt8(paddingBytes, packet.writeUInt32BE(1 + payloadBytes + paddingBytes));
    if (used + paddingBytes > random.length) {
      randomFillSync(random);
      used = 0;
    }
    for (let at = paddingAt; at < paddingAt + paddingBytes; at++) packet[at] = random[used++] ?? 0;
    return packet;
  }

  /**
   * For the full packets of an upload, which all have one size. At gigabit rates, so many dead buffers would make V8
   * collect the whole heap several times a second. `flushed` says that the kernel has taken every packet so far.
   */
  recycle(payloadBytes: number, flushed: boolean): Buffer {
    let stock = this.#stock?.deref();
    if (flushed || !stock) this.#inUse = 0;
    if (!stock) this.#stock = new WeakRef((stock = []));
    if (this.#inUse === KEPT_PACKETS) return this.make(payloadBytes);
    const index = this.#inUse++;
    return (stock[index] = this.make(payloadBytes, stock[index]));
  }
}
