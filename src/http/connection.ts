// Opens the socket of one HTTP connection, plain or TLS.
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import { formatAddress, type Endpoint } from '../core/address.js';
import { wrongValue } from '../core/check.js';
import { afterRunTime } from '../core/time/clock.js';
import type { Dialer } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { TunnelSocket } from '../socket/tunnel-socket.js';

const TLS_HANDSHAKE_MS = 10_000;

/** Destroys a socket whose dial failed or whose stream was cut, in the way that its HTTP client understands. */
export type Fail = (socket: Socket, error: Error) => void;

/** Options that are Node's to judge, so that only their kind is checked here. */
export function checkNodeOptions<T extends object>(name: string, value: T | undefined): T | undefined {
  const given: unknown = value;
  if (given === undefined || (typeof given === 'object' && given !== null && !Array.isArray(given)))
    return value;
  throw wrongValue(name, 'an object', given);
}

/**
 * Returns while the dial is under way. Until an agent has returned its socket, Node neither times a request out,
 * nor aborts it, nor counts it for `maxSockets`.
 */
export function openPlain(dialer: Dialer, to: Endpoint, fail: Fail): Socket {
  const socket = TunnelSocket.unconnected(dialer, (error) => fail(socket, error)).connect(to) as Socket;
  return socket;
}

function limitHandshake(secure: TLSSocket, lower: TunnelSocket, to: Endpoint): void {
  lower.once('connect', () => {
    const cancel = afterRunTime(TLS_HANDSHAKE_MS, () => {
      const message = `${formatAddress(to)} did not finish the TLS handshake within ${formatMs(TLS_HANDSHAKE_MS)}`;
      secure.destroy(new TunnelError('timeout', message, { phase: 'stream' }));
    });
    secure.once('secureConnect', cancel).once('close', cancel);
  });
}

export function openSecure(
  dialer: Dialer,
  to: Endpoint,
  fail: Fail,
  startTls: (lower: Duplex) => TLSSocket,
): TLSSocket {
  const lower = TunnelSocket.unconnected(dialer, (error) => fail(secure, error)).connect(to);
  let secure: TLSSocket;
  try {
    secure = startTls(lower);
  } catch (error) {
    lower.destroy();
    throw error;
  }
  // Node passes these on only to a real socket, and an idle connection would hold up a drain.
  secure.ref = () => (lower.ref(), secure);
  secure.unref = () => (lower.unref(), secure);
  Object.defineProperty(secure, 'via', { get: () => lower.via });
  Object.defineProperty(secure, 'confirmAlive', { value: () => lower.confirmAlive() });
  Object.defineProperty(secure, 'adoptContext', { value: () => lower.adoptContext() });
  limitHandshake(secure, lower, to);
  return secure;
}
