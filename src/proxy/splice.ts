// Joins two streams so that each side learns how the other ended: an EOF as an EOF, a failure as a reset.
import { finished, type Duplex } from 'node:stream';
import { formatAddress, type Endpoint } from '../core/address.js';
import { messageOf, quoteThrown, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import type { OnError } from './client-errors.js';
import { cut, noteSent } from './reset.js';

const log = logger('proxy');

/** What `from` sent before its EOF is whole, so `to` still gets it, unless it sends what can no longer arrive. */
function flushAndClose(from: Duplex, to: Duplex): void {
  to.unpipe(from);
  to.once('data', () => cut(to)).resume();
  finished(to, { readable: false }, () => to.destroy());
}

/**
 * Both streams must allow half-open. Only the first failure counts, since it brings on the other. It is not reported
 * if the client itself broke off, or if the stream that failed had delivered all of its bytes.
 */
export function splice(client: Duplex, target: Duplex, address: Endpoint, report: OnError): void {
  const what = `a stream to ${formatAddress(address)} was cut`;
  let failures = 0;
  const carry = (from: Duplex, to: Duplex): void => {
    finished(from, (cause) => {
      if (!cause) return;
      log(`${what}: ${messageOf(cause)}`);
      const isNews = failures++ === 0 && !from.readableEnded;
      if (isNews && cause instanceof TunnelError) report(cause);
      else if (isNews && from === target) {
        report(new TunnelError('lost', `${what}: ${quoteThrown(cause, true)}`, { phase: 'stream', cause }));
      }
      if (from.readableEnded) flushAndClose(from, to);
      else cut(to);
    });
    from.pipe(to);
    from.on('data', (chunk: Buffer) => noteSent(to, chunk.length));
  };
  carry(client, target);
  carry(target, client);
}
