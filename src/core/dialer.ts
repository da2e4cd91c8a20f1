import type { Duplex } from 'node:stream';
import { onAbort } from './abort.js';
import { type Address, type Endpoint, parseAddress } from './address.js';
import { ignore } from './callback.js';
import {
  checkBoolean,
  checkDrainMs,
  checkMs,
  checkObject,
  checkSignal,
  MAX_TIMER_MS,
  optional,
  wrongValue,
} from './check.js';
import { boundedWait } from './time/deadline.js';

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
  /**
   * How long open sockets may take to end before they are cut. Without it they have 5 s, and what they have written by
   * then is awaited for as long as the host keeps taking it. With it, the host has only half a second and three round trips more, which on
   * a slow link may not deliver a command's signal. It may be 0.
   */
  drainMs?: number;
}

/** A listener that this library has made. */
export interface BoundListener<Bound extends Endpoint = Endpoint> extends AsyncDisposable {
  address: Bound;
  close(options?: CloseOptions): Promise<void>;
}

/** Lets `await using` close it. */
export function boundListener(listener: Pick<BoundListener, 'address' | 'close'>): BoundListener {
  return Object.assign(listener, { [Symbol.asyncDispose]: () => listener.close() });
}

/** A health check of one host. It passes by resolving. */
export type Probe = (context: { dialer: Dialer; host: string; signal: AbortSignal }) => Promise<unknown>;

export interface DrainLimit {
  /** How long sockets may take to end. */
  ms: number;
  /** Whether bytes that were written by then may take longer. Not if the caller chose `ms`. */
  patient: boolean;
}

export const DEFAULT_DRAIN: DrainLimit = { ms: 5000, patient: true };
/** Sockets run to their end. */
export const ENDLESS_DRAIN: DrainLimit = { ms: MAX_TIMER_MS, patient: true };

/**
 * Dials through any dialer, even one that ignores the signal: an abort rejects at once, and a stream that comes
 * after it is destroyed. The stream may have failed before its owner listens, so the owner reads `errored`.
 */
export function dialStream<Stream extends Duplex>(
  dialer: { dial(to: Address, options: DialOptions): Promise<Stream> },
  to: Address,
  options: DialOptions & { signal: AbortSignal },
): Promise<Stream> {
  const { signal } = options;
  return boundedWait({
    signal,
    start(resolve, reject) {
      const dial = async (): Promise<void> => {
        const stream = await dialer.dial(to, options);
        stream.on('error', ignore);
        if (signal.aborted) stream.destroy();
        else resolve(stream);
      };
      dial().catch(reject);
      return ignore;
    },
  });
}

/** As `dialStream`, for a stream that lives no longer than the signal. */
export async function dialScoped<Stream extends Duplex>(
  ...[dialer, to, options]: Parameters<typeof dialStream<Stream>>
): Promise<Stream> {
  const stream = await dialStream(dialer, to, options);
  if (options.signal.aborted) stream.destroy();
  options.signal.throwIfAborted();
  onAbort(options.signal, () => stream.destroy());
  return stream;
}

export function checkDialer(name: string, value: unknown): Dialer {
  if (typeof (value as Partial<Dialer> | null | undefined)?.dial === 'function') return value as Dialer;
  throw wrongValue(name, 'a pool, a tunnel or another object with a dial method', value);
}

/** `more` are further options, which the caller checks. */
export function checkDialOptions(value: unknown, ...more: string[]): DialOptions {
  const given = checkObject('the options of dial', value, ['signal', 'timeoutMs', 'allowHalfOpen', ...more]);
  return {
    signal: optional('signal', given.signal, checkSignal),
    timeoutMs: optional('timeoutMs', given.timeoutMs, checkMs),
    allowHalfOpen: optional('allowHalfOpen', given.allowHalfOpen, checkBoolean),
  };
}

/** The arguments of a `dial`, checked. */
export function checkDial(
  to: unknown,
  options: unknown,
  ...more: string[]
): DialOptions & { target: Endpoint } {
  return { target: parseAddress('the target', to), ...checkDialOptions(options, ...more) };
}

export function checkDrain(drainMs: unknown, fallback: DrainLimit = DEFAULT_DRAIN): DrainLimit {
  return drainMs === undefined ? fallback : { ms: checkDrainMs('drainMs', drainMs), patient: false };
}

/** The limit that the options of a `close` set. */
export function drainOf(options: unknown, fallback?: DrainLimit): DrainLimit {
  return checkDrain(checkObject('the options of close', options, ['drainMs']).drainMs, fallback);
}
