// What a listener's `onError` hears.
import { formatAddress, type Endpoint } from '../core/address.js';
import { runCallback } from '../core/callback.js';
import { checkFunction, optional } from '../core/check.js';
import { codeOf, quoteThrown, TunnelError } from '../core/errors.js';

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
