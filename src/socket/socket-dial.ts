// From the arguments of a socket's `connect` to a dialer's stream.
import { isIP } from 'node:net';
import type { Duplex } from 'node:stream';
import { type Endpoint, parseAddress } from '../core/address.js';
import { type Dialer, dialStream } from '../core/dialer.js';
import { connectError } from './socket-errors.js';

/** As in `net.connect`. Its other options are accepted, and mean nothing in a tunnel. */
export interface SocketConnectOptions {
  port?: number;
  /** Default: `localhost`, as the SSH host sees it. */
  host?: string;
  path?: string;
  signal?: AbortSignal;
  timeout?: number;
}

export function connectOptions(
  first: number | string | SocketConnectOptions,
  host?: string,
): SocketConnectOptions {
  if (typeof first === 'object') return { ...first };
  return typeof first === 'string' && !/^\d+$/.test(first) ? { path: first } : { port: Number(first), host };
}

export function targetOf({ path, host, port }: SocketConnectOptions): Endpoint {
  return parseAddress('the target', path ? { path } : { host: host || 'localhost', port: Number(port) });
}

/**
 * The SSH host resolves a name, and does not say when or to what. Clients such as got wait for `lookup` to stop one
 * deadline and start the next, so `onLookup` is called as soon as they can listen, and before the stream is given.
 */
export async function dialTarget(
  dialer: Dialer,
  to: Endpoint,
  signal: AbortSignal,
  onLookup: (name: string) => void,
): Promise<Duplex> {
  let name = 'host' in to && !isIP(to.host) ? to.host : undefined;
  const announce = (): void => {
    if (name !== undefined) onLookup(name);
    name = undefined;
  };
  if (name !== undefined) setImmediate(announce);
  try {
    const stream = await dialStream(dialer, to, { signal, allowHalfOpen: true });
    announce();
    return stream;
  } catch (error) {
    throw connectError(error, to, signal);
  }
}
