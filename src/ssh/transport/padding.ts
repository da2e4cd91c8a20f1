import { randomFillSync } from 'node:crypto';
import type { PacketMaker } from './packet-recycler.js';

/** A multiple of every cipher's block size, so payloads that differ by this much get the same padding. */
const BLOCK_BYTES = 16;
const HEADER_BYTES = 5;

/** Each byte is used once, by whichever tunnel needs it. */
const random = Buffer.allocUnsafeSlow(8192);
let used = random.length;

function fillRandom(packet: Buffer, from: number, count: number): void {
  if (used + count > random.length) {
    randomFillSync(random);
    used = 0;
  }
  for (let at = from; at < from + count; at++) packet[at] = random[used++] ?? 0;
}

/**
 * Has one cipher draw its padding in bulk. ssh2 asks the system for each packet's few bytes, which is a third of the
 * CPU time of a dial. The layout is still the cipher's own: it is learnt from the first packet of each size.
 */
export function drawPaddingInBulk(cipher: PacketMaker): void {
  const allocate = cipher.allocPacket.bind(cipher);
  const layouts: ({ paddingBytes: number; trailerBytes: number } | undefined)[] = [];
  cipher.allocPacket = (payloadBytes) => {
    const layout = layouts[payloadBytes % BLOCK_BYTES];
    const paddingAt = HEADER_BYTES + payloadBytes;
    if (!layout) {
      const first = allocate(payloadBytes);
      layouts[payloadBytes % BLOCK_BYTES] = {
        paddingBytes: first.readUInt8(4),
        trailerBytes: first.length - paddingAt,
      };
      return first;
    }
    const packet = Buffer.allocUnsafe(paddingAt + layout.trailerBytes);
    packet.writeUInt8(layout.paddingBytes, packet.writeUInt32BE(1 + payloadBytes + layout.paddingBytes));
    fillRandom(packet, paddingAt, layout.paddingBytes);
    return packet;
  };
}
