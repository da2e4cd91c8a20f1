import type { OnReadOpts } from 'node:net';

/** An idle tunnel holds one slab, so it starts small. */
const MIN_SLAB_BYTES = 8 * 1024;
const MAX_SLAB_BYTES = 512 * 1024;

/**
 * Reads a TCP socket into slabs that grow with the traffic. Node's own reads stop at 64 KiB, which splits every
 * other SSH packet, and ssh2 copies each split one. Bytes are decrypted where they lie and handed on from there,
 * so no part of a slab is used twice.
 */
export function slabReads(onChunk: (chunk: Buffer) => void): OnReadOpts {
  let free = Buffer.alloc(0);
  let slabBytes = MIN_SLAB_BYTES;
  return {
    buffer() {
      if (free.length < slabBytes / 8 || free.buffer.byteLength > slabBytes * 8) {
        free = Buffer.allocUnsafeSlow(slabBytes);
      }
      return free;
    },
    callback(bytes) {
      const chunk = free.subarray(0, bytes);
      if (bytes >= slabBytes / 2) slabBytes = Math.min(MAX_SLAB_BYTES, slabBytes * 2);
      else if (bytes < slabBytes / 32) slabBytes = Math.max(MIN_SLAB_BYTES, slabBytes / 2);
      free = free.subarray(bytes);
      onChunk(chunk);
      return true;
    },
  };
}
