// Ends a stream in a way that its peer cannot take for an EOF.
import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { TLSSocket } from 'node:tls';
import { afterRunTime } from '../core/time/clock.js';

// A peer on Node 20 that finds a reset behind unread bytes reports a clean end: libuv takes the hang-up for EOF.
// TCP does not tell what a peer has read, so the reset waits for as long as a brisk reader would need. It must
// wait no longer, or a client would send its next request into a connection that is already dead.
const READER_DELAY_MS = 10;
const READER_BYTES_PER_MS = 16 * 1024;
export const MAX_RESET_DELAY_MS = 500;

const readBy = new WeakMap<Duplex, number>();

export function noteSent(to: Duplex, bytes: number): void {
  const now = performance.now();
  const startsAt = Math.max(readBy.get(to) ?? 0, now + READER_DELAY_MS);
  readBy.set(to, Math.min(startsAt + bytes / READER_BYTES_PER_MS, now + MAX_RESET_DELAY_MS));
}

/** The socket under a TLS socket, which alone can send a reset. Node has no public way to it. */
export function transportOf(stream: Duplex): Duplex {
  const parent = stream instanceof TLSSocket ? (stream as { _parent?: unknown })._parent : undefined;
  return parent instanceof Socket ? parent : stream;
}

/** The TCP socket that a reset of this stream goes through, if one is possible and called for. */
function resettable(stream: Duplex): Socket | undefined {
  // A stream that has written its last byte is whole. Also, libuv refuses a reset during a shutdown, and
  // Node then never closes the descriptor.
  if (stream.destroyed || (stream.writableEnded && stream.writableLength === 0)) return undefined;
  const transport = transportOf(stream);
  if (!(transport instanceof Socket) || transport instanceof TLSSocket) return undefined;
  return transport.connecting || transport.localPort === undefined ? undefined : transport;
}

/** Destroys a stream, with a TCP reset where it has TCP under it. */
export function cut(stream: Duplex): void {
  const destroy = (): void => {
    resettable(stream)?.resetAndDestroy();
    stream.destroy();
  };
  const delayMs = stream.writableNeedDrain
    ? MAX_RESET_DELAY_MS
    : (readBy.get(stream) ?? 0) - performance.now();
  if (delayMs > 0 && resettable(stream)) stream.once('close', afterRunTime(delayMs, destroy));
  else destroy();
}
