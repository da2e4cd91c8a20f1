// What a listener's `onError` hears.
import type { Duplex } from 'node:stream';
import { formatAddress, type Endpoint } from '../core/address.js';
import { runCallback } from '../core/callback.js';
import { checkFunction, optional } from '../core/check.js';
import { codeOf, messageOf, quoteThrown, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';

const log = logger('proxy');

export type OnError = (error: TunnelError) => void;

/** Gives a function that is always there, and never throws. */
export function checkOnError(value: unknown): OnError {
  const onError = optional('onError', value, checkFunction);
  return (error) => onError && runCallback('onError', () => onError(error));
}

/** A caller's own dialer, like a plain socket, fails with errors of other kinds. */
export function dialFailure(to: Endpoint, cause: unknown): TunnelError {
  if (cause instanceof TunnelError) return cause;
  const message = `could not connect to ${formatAddress(to)}: ${quoteThrown(cause, true)}`;
  return new TunnelError('target-unreachable', message, { phase: 'connect', code: codeOf(cause), cause });
}

/**
 * Hears the failures of a client's stream and its target's. Only the first counts, since it brings on the other. It is
 * not reported if the client itself broke off, or if the stream that failed had delivered all of its bytes.
 */
export function cutReporter(
  to: Endpoint,
  target: Duplex,
  report: OnError,
): (cause: Error, failed: Duplex) => void {
  const cut = `a stream to ${formatAddress(to)} was cut`;
  let hasFailed = false;
  return (cause, failed) => {
    log(`${cut}: ${messageOf(cause)}`);
    if (hasFailed) return;
    hasFailed = true;
    if (failed.readableEnded) return;
    if (cause instanceof TunnelError) report(cause);
    else if (failed === target) {
      report(new TunnelError('lost', `${cut}: ${quoteThrown(cause, true)}`, { phase: 'stream', cause }));
    }
  };
}
