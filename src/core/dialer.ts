import type { Duplex } from 'node:stream';
import type { Address, Endpoint } from './address.js';
import {
  checkBoolean,
  checkDrainMs,
  checkMs,
  checkObject,
  checkSignal,
  optional,
  wrongValue,
} from './check.js';

export interface DialOptions {
  /** Cancels the dial. It has no effect on the socket once that is open. */
  signal?: AbortSignal;
  /** For the whole dial, by the wall clock. Default: `deadlines.dialMs`. */
  timeoutMs?: number;
  /** Whether the socket stays writable after the target's EOF. Default: false. */
  allowHalfOpen?: boolean;
}

/** Anything that opens byte streams: a pool, one of its hosts, a tunnel, or your own. */
export interface Dialer {
  dial(to: Address, options?: DialOptions): Promise<Duplex>;
}

export interface CloseOptions {
  /** How long open sockets may take to end before they are cut. */
  drainMs?: number;
}

export interface Listener {
  address: Endpoint;
  close(options?: CloseOptions): Promise<void>;
}

/** A health check of one host. It passes by resolving. */
export type Probe = (context: { dialer: Dialer; host: string; signal: AbortSignal }) => Promise<unknown>;

export const DEFAULT_DRAIN_MS = 5000;

export function checkDialer(name: string, value: unknown): Dialer {
  if (typeof (value as Partial<Dialer> | null | undefined)?.dial === 'function') return value as Dialer;
  throw wrongValue(name, 'a pool, a tunnel or another object with a dial method', value);
}

export function checkDialOptions(value: unknown): DialOptions {
  const given = checkObject('the options of dial', value, ['signal', 'timeoutMs', 'allowHalfOpen']);
  return {
    signal: optional('signal', given.signal, checkSignal),
    timeoutMs: optional('timeoutMs', given.timeoutMs, checkMs),
    allowHalfOpen: optional('allowHalfOpen', given.allowHalfOpen, checkBoolean),
  };
}

/** The `drainMs` in the options of a `close`. */
export function drainMsOf(options: unknown, fallbackMs: number = DEFAULT_DRAIN_MS): number {
  const { drainMs } = checkObject('the options of close', options, ['drainMs']);
  return optional('drainMs', drainMs, checkDrainMs) ?? fallbackMs;
}
