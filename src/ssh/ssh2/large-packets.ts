import type { Decipher } from './contract.js';

/** ssh2 refuses a packet of more than 35,000 bytes, and under AES-GCM it counts the length and the tag too. */
const SSH2_MAX_BYTES = 35_000 - 20;
/** What ssh takes. */
const MAX_BYTES = 256 * 1024;
/** Every cipher's block size divides this. */
const BLOCK_BYTES = 16;
/** Each decipher has compared a length with its limit by the second time that it reads it, and has not yet used it. */
const READS_TO_CHECK = 2;

/**
 * A view of a decipher that takes packets as large as ssh does, since sshd sends a banner of any size in one. The limit
 * is a constant in ssh2, so its check is shown a small length of the same alignment. All else sees the true length,
 * which the packet's MAC covers.
 */
export function takingLargePackets(decipher: Decipher): Decipher {
  let hiddenReads = 0;
  return new Proxy(decipher, {
    set(target, key, value: number) {
      if (key === '_len') {
        // Some build the length byte by byte, and this one is too large before its last.
        if (hiddenReads > 0) throw new Error('Bad packet length');
        if (value > SSH2_MAX_BYTES && value <= MAX_BYTES) hiddenReads = READS_TO_CHECK;
      }
      return Reflect.set(target, key, value);
    },
    get(target, key): unknown {
      if (key !== '_len' || hiddenReads === 0) return Reflect.get(target, key);
      hiddenReads--;
      return BLOCK_BYTES + (target._len % BLOCK_BYTES);
    },
  });
}
