const KEPT_PACKETS = 16;
const HEADER_BYTES = 5;

/** The part of ssh2's cipher that makes an empty packet: its header, room for the payload, and padding. */
export interface PacketMaker {
  allocPacket(payloadBytes: number): Buffer;
}

interface Stock {
  maker: PacketMaker;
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

  take(maker: PacketMaker, payloadBytes: number): Buffer {
    const stock = this.#stock?.deref();
    const fits = stock?.maker === maker && stock.payloadBytes === payloadBytes;
    const used = fits ? stock.packets[this.#inUse] : undefined;
    if (stock && used) {
      this.#inUse++;
      // It was encrypted in place. The old padding does as well as new.
      stock.header.copy(used);
      return used;
    }
    const packet = maker.allocPacket(payloadBytes);
    if (!fits) {
      const header = Buffer.from(packet.subarray(0, HEADER_BYTES));
      this.#stock = new WeakRef({ maker, payloadBytes, header, packets: [packet] });
      this.#inUse = 1;
    } else if (stock.packets.length < KEPT_PACKETS) {
      this.#inUse = stock.packets.push(packet);
    }
    return packet;
  }

  /** Call it when the kernel has taken every packet so far. */
  reclaim(): void {
    this.#inUse = 0;
  }
}
