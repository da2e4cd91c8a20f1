import type { Cipher } from './contract.js';

const KEPT_PACKETS = 16;
export const HEADER_BYTES = 5;

interface Stock {
  cipher: Cipher;
  payloadBytes: number;
  header: Buffer;
  packets: Buffer[];
}

/**
 * Reuses the packets of a bulk upload. A new one costs a call for random padding, and at gigabit rates
 * so many dead buffers make V8 collect the whole heap several times a second.
 */
export class PacketRecycler {
  /** Weak, so that a tunnel which has stopped uploading keeps none. */
  #stock: WeakRef<Stock> | undefined;
  #inUse = 0;

  /** `flushed` says that the kernel has taken every packet so far. */
  take(cipher: Cipher, payloadBytes: number, flushed: boolean): Buffer {
    if (flushed) this.#inUse = 0;
    const stock = this.#stock?.deref();
    const fits = stock?.cipher === cipher && stock.payloadBytes === payloadBytes;
    const used = fits ? stock.packets[this.#inUse] : undefined;
    if (stock && used) {
      this.#inUse++;
      // It was encrypted in place. The old padding does as well as new.
      stock.header.copy(used);
      return used;
    }
    const packet = cipher.allocPacket(payloadBytes);
    if (!fits) {
      const header = Buffer.from(packet.subarray(0, HEADER_BYTES));
      this.#stock = new WeakRef({ cipher, payloadBytes, header, packets: [packet] });
      this.#inUse = 1;
    } else if (stock.packets.length < KEPT_PACKETS) {
      this.#inUse = stock.packets.push(packet);
    }
    return packet;
  }
}
