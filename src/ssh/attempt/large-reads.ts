import type { OnReadOpts } from 'node:net';

const READ_BYTES = 512 * 1024;

/** All sockets share it, since each read is copied out before the next begins. */
let landing: Buffer | undefined;

/**
 * Reads as much as a TCP socket has. Node's own reads stop at 64 KiB, which splits every other SSH packet, and
 * ssh2 copies each split one into a buffer of its own.
 *
 * Reading straight into fresh buffers is not safe: after any uncaught exception in the same tick, Node ignores
 * the next buffer that it was given, and reads over the last one.
 */
export function largeReads(onChunk: (chunk: Buffer) => void): OnReadOpts {
  const buffer = (landing ??= Buffer.allocUnsafeSlow(READ_BYTES));
  return {
    buffer,
    callback(bytes) {
      const chunk = Buffer.allocUnsafeSlow(bytes);
      buffer.copy(chunk, 0, 0, bytes);
      onChunk(chunk);
      return true;
    },
  };
}
