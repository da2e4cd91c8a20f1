// Opens the socket of one HTTP connection, plain or TLS.
import type { ClientRequestArgs } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import { formatAddress, parseAddress, type Endpoint } from '../core/address.js';
import { configError, wrongValue } from '../core/check.js';
import { afterRunTime } from '../core/time/clock.js';
import type { Dialer } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { TunnelSocket } from '../socket/tunnel-socket.js';

const TLS_HANDSHAKE_MS = 10_000;

/** What a plain socket has of a TunnelSocket, and TLS passes on. */
export type Tunneled = Pick<TunnelSocket, 'via' | 'draining' | 'confirmAlive' | 'adoptContext' | 'abandon'>;
export type HttpSocket = Socket & Tunneled & { alpnProtocol?: unknown };

/** Destroys a socket whose dial failed or whose stream was cut, in the way that its HTTP client understands. */
export type Fail = (socket: Socket, error: Error) => void;

/**
 * The checks of every export. The options are Node's to judge, so only their kind is checked. Bun has its own node:http
 * and undici, which connect directly whatever an agent or a connector says.
 */
export function checkCall(caller: string, name: string, options: unknown): void {
  if (process.versions.bun) {
    const cure = 'Run on Node, or send the requests to a port from forwardLocal (tunnelpool/proxy)';
    throw configError(`${caller} cannot work on Bun, whose HTTP clients would go around the tunnel. ${cure}`);
  }
  if (options !== undefined && (typeof options !== 'object' || options === null || Array.isArray(options)))
    throw wrongValue(name, 'an object', options);
}

export function targetOf({ socketPath, host, port }: ClientRequestArgs): Endpoint {
  return parseAddress('the target', socketPath ? { path: socketPath } : { host, port: Number(port) });
}

/**
 * Returns while the dial is under way. Until an agent has returned its socket, Node neither times a request out,
 * nor aborts it, nor counts it for `maxSockets`.
 */
export function openPlain(dialer: Dialer, to: Endpoint, fail: Fail): Socket {
  const socket = TunnelSocket.unconnected(dialer, (error) => fail(socket, error)) as unknown as Socket;
  return socket.connect(to);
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
  Object.defineProperty(secure, 'draining', { get: () => lower.draining });
  lower.on('draining', () => secure.emit('draining')).on('silent', () => secure.emit('silent'));
  Object.defineProperty(secure, 'confirmAlive', { value: () => lower.confirmAlive() });
  Object.defineProperty(secure, 'adoptContext', { value: () => lower.adoptContext() });
  Object.defineProperty(secure, 'abandon', { value: () => lower.abandon() });
  // Clients such as got time each step by these events.
  Object.assign(secure, { connecting: true });
  lower.on('lookup', (...found: unknown[]) => secure.emit('lookup', ...found));
  lower.once('connect', () => {
    const cancel = afterRunTime(TLS_HANDSHAKE_MS, () => {
      const message = `${formatAddress(to)} did not finish the TLS handshake within ${formatMs(TLS_HANDSHAKE_MS)}`;
      secure.destroy(new TunnelError('timeout', message, { phase: 'stream' }));
    });
    secure.once('secureConnect', cancel).once('close', cancel);
    Object.assign(secure, { connecting: false }).emit('connect');
  });
  return secure;
}
