// Joins two streams so that each side learns how the other ended: an EOF as an EOF, a failure as a reset.
import { finished, type Duplex } from 'node:stream';
import { cut, noteSent } from './reset.js';

type OnFailure = (error: Error, failed: Duplex) => void;

/** What `from` sent before its EOF is whole, so `to` still gets it, unless it sends what can no longer arrive. */
function flushAndClose(from: Duplex, to: Duplex): void {
  to.unpipe(from);
  to.once('data', () => cut(to)).resume();
  finished(to, { readable: false }, () => to.destroy());
}

function carry(from: Duplex, to: Duplex, onFailure: OnFailure): void {
  finished(from, (error) => {
    if (!error) return;
    onFailure(error, from);
    if (from.readableEnded) flushAndClose(from, to);
    else cut(to);
  });
  from.pipe(to);
  from.on('data', (chunk: Buffer) => noteSent(to, chunk.length));
}

/** Both streams must allow half-open. `onFailure` may be called for each of them. */
export function splice(one: Duplex, other: Duplex, onFailure: OnFailure): void {
  carry(one, other, onFailure);
  carry(other, one, onFailure);
}
