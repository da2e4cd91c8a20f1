import { isIP, type Socket } from 'node:net';
import { connect, type ConnectionOptions, type TLSSocket } from 'node:tls';
import { ignore } from '../core/callback.js';
import { checkInteger } from '../core/check.js';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { asError, codeOf, restate, TunnelError } from '../core/errors.js';
import { dropOldest } from '../core/weak-cache.js';
import { checkCall, openPlain, openSecure, targetOf, type Fail, type HttpSocket } from './connection.js';
import { forUndici } from './http2-frames.js';

/** As in undici. */
const MAX_CACHED_SESSIONS = 100;

/** What undici asks of a connector. Written out, so that these types need no undici. */
export interface Origin {
  hostname: string;
  protocol: string;
  port: string;
  servername?: string | null;
  socketPath?: string | null;
}

export type Connector = (
  origin: Origin,
  callback: (...result: [null, Socket] | [Error, null]) => void,
) => void;

/**
 * undici takes ECONNRESET for the end of a response that has no length, which would pass a cut one as whole.
 * So the error wears undici's own code for a broken socket, until undici has seen it.
 */
function failInUse(socket: Socket, error: Error): void {
  if (codeOf(error) !== 'ECONNRESET') {
    socket.destroy(error);
    return;
  }
  const disguise = { code: 'UND_ERR_SOCKET' };
  const copy =
    error instanceof TunnelError
      ? Object.assign(restate(error, error.message, disguise), { syscall: error.syscall, errno: error.errno })
      : new TunnelError('lost', error.message, { ...disguise, phase: 'stream', cause: error });
  socket.prependOnceListener('close', () => Object.assign(copy, { code: 'ECONNRESET' })).destroy(copy);
}

/** undici tells a connector nothing of its requests, but it unrefs a socket for as long as that has none. */
function closeOnDrain(socket: HttpSocket): void {
  const [ref, unref] = [socket.ref.bind(socket), socket.unref.bind(socket)];
  let idle = false;
  const review = (): HttpSocket => (idle && socket.draining ? socket.destroy() : socket);
  socket.ref = () => ((idle = false), ref());
  socket.unref = () => ((idle = true), unref(), review());
  socket.once('draining', review);
}

type TlsOptions = ConnectionOptions & { maxCachedSessions?: number | null };

/**
 * Returns while the dial is under way.
 * @internal
 */
export type Open = (origin: Origin, fail: Fail) => HttpSocket;

/**
 * Opens the sockets that undici asks for, and keeps their TLS sessions.
 * @internal
 */
export function originOpener(dialer: Dialer, tls: TlsOptions | undefined): Open {
  const given = tls?.maxCachedSessions ?? MAX_CACHED_SESSIONS;
  const limit = checkInteger('tls.maxCachedSessions', given, 0, Number.MAX_SAFE_INTEGER);
  /** The latest TLS session of each target, oldest first. */
  const sessions = new Map<string, Buffer>();

  const startTls = (key: string, options: ConnectionOptions): TLSSocket => {
    const offered = sessions.get(key);
    // A server that fails on a session would otherwise be offered it for ever.
    const forget = (): unknown => sessions.get(key) === offered && sessions.delete(key);
    const session = tls?.session ?? offered;
    const socket = connect({ ALPNProtocols: ['http/1.1'], ...tls, session, ...options });
    socket.once('error', forget).once('secureConnect', () => socket.off('error', forget));
    // Node holds this event back until it has accepted the certificate.
    return socket.on('session', (issued: Buffer) => {
      sessions.delete(key);
      dropOldest(sessions.set(key, issued), limit);
    });
  };

  const open = (origin: Origin, fail: Fail): Socket => {
    const { hostname: host, socketPath } = origin;
    const secure = origin.protocol === 'https:';
    const to = targetOf({ socketPath: socketPath ?? '', host, port: origin.port || (secure ? 443 : 80) });
    if (!secure) return openPlain(dialer, to, fail);
    // As in undici, a request's own name comes first: its `servername`, or else its Host header.
    // SNI may not carry an IP address. Without a name, Node checks the certificate against `host`.
    const servername = origin.servername || (tls?.servername ?? (isIP(host) ? undefined : host));
    // Node checks no certificate on a resumed session, so the key holds the names to check as well as the address.
    const key = JSON.stringify([to, host, servername]);
    return openSecure(dialer, to, fail, (socket) => startTls(key, { host, servername, socket }));
  };
  return open as Open;
}

/**
 * For an undici Agent of your own: `new Agent({ connect: undiciConnector(pool) })`. Prefer `createDispatcher`, in
 * tunnelpool/undici. To offer HTTP/2, pass `ALPNProtocols: ['h2', 'http/1.1']`.
 * It resumes the TLS sessions of the last `maxCachedSessions` targets: 100 by default, and none with 0. Only `dialMs` bounds its dial.
 */
export function undiciConnector(
  dialer: Dialer,
  tls?: ConnectionOptions & { maxCachedSessions?: number | null },
): Connector {
  checkDialer('dialer', dialer);
  checkCall('undiciConnector', 'tls', tls);
  const open = originOpener(dialer, tls);

  return (origin, callback) => {
    let inUse = false;
    let socket: HttpSocket;
    try {
      socket = open(origin, (failed, error) => (inUse ? failInUse(failed, error) : failed.destroy(error)));
    } catch (error) {
      process.nextTick(callback, asError(error), null);
      return;
    }
    const onError = (error: Error): void => callback(error, null);
    // undici 6 adds its own listener some ticks after the callback.
    socket.on('error', ignore).once('error', onError);
    socket.once(origin.protocol === 'https:' ? 'secureConnect' : 'connect', () => {
      inUse = true;
      const given = forUndici(socket.off('error', onError));
      closeOnDrain(given);
      callback(null, given);
    });
  };
}
