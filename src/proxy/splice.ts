// Joins two streams so that each side learns how the other ended: an EOF as an EOF, a failure as a reset.
import { Socket } from 'node:net';
import { finished, type Duplex } from 'node:stream';
import { TLSSocket } from 'node:tls';

/** The socket under a TLS socket, which alone can send a reset. Node has no public way to it. */
export function transportOf(stream: Duplex): Duplex {
  const parent = stream instanceof TLSSocket ? (stream as { _parent?: unknown })._parent : undefined;
  return parent instanceof Socket ? parent : stream;
}

/** Destroys a stream, with a TCP reset where it has TCP under it. */
export function cut(stream: Duplex): void {
  if (stream.destroyed) return;
  const transport = transportOf(stream);
  // A stream that has written its last byte is whole. Also, libuv refuses a reset during a shutdown, and
  // Node then never closes the descriptor.
  const whole = stream.writableEnded && stream.writableLength === 0;
  const isTcp = transport instanceof Socket && !transport.connecting && transport.localPort !== undefined;
  if (isTcp && !whole && !(transport instanceof TLSSocket)) transport.resetAndDestroy();
  stream.destroy();
}

/** What `from` sent before its EOF is whole, so `to` still gets it, unless it sends what can no longer arrive. */
function flushAndClose(from: Duplex, to: Duplex): void {
  to.unpipe(from);
  to.once('data', () => cut(to)).resume();
  finished(to, { readable: false }, () => to.destroy());
}

function carry(from: Duplex, to: Duplex, onFailure: (error: Error) => void): void {
  finished(from, (error) => {
    if (!error) return;
    onFailure(error);
    if (from.readableEnded) flushAndClose(from, to);
    else cut(to);
  });
  from.pipe(to);
}

/** Both streams must allow half-open. `onFailure` may be called for each of them. */
export function splice(one: Duplex, other: Duplex, onFailure: (error: Error) => void): void {
  carry(one, other, onFailure);
  carry(other, one, onFailure);
}
