// A local server, plain or TLS, that hands over each client and drains them when it closes.
import { createServer, type Server, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { createServer as createTlsServer, type TlsOptions, type TLSSocket } from 'node:tls';
import { onAbort } from '../core/abort.js';
import { type BoundAddress, formatAddress, type Endpoint } from '../core/address.js';
import { optionError } from '../core/check.js';
import { type BoundListener, boundListener, type Dialer, dialStream, drainMsOf } from '../core/dialer.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import { bind } from './bind.js';
import { cutReporter, dialFailure, type OnError } from './client-errors.js';
import { GREETING_MS } from './greeting.js';
import { OpenSockets } from './open-sockets.js';
import { cut, noteSent, transportOf } from './reset.js';
import { splice } from './splice.js';

const log = logger('proxy');

/** Keepalive finds a client that vanished, which would hold its channel for ever. */
export const SOCKET_OPTIONS = {
  allowHalfOpen: true,
  noDelay: true,
  keepAlive: true,
  keepAliveInitialDelay: 60_000,
} as const;

export interface Client {
  socket: Socket;
  /** Aborts when the listener's drain is over. */
  signal: AbortSignal;
  /** Tells `onError` why the client is turned away. `connectTo` does that for its own failures. */
  report: OnError;
  /** Dials, sends `accepted` to the client, and joins the two. Rejects if the client or the listener goes first. */
  connectTo(to: Endpoint, accepted?: Buffer): Promise<void>;
}

async function dialFor(
  { socket: client, signal: closed, report }: Omit<Client, 'connectTo'>,
  dialer: Dialer,
  to: Endpoint,
): Promise<Duplex> {
  closed.throwIfAborted();
  const wanted = new AbortController();
  const onGone = (): void => wanted.abort(new Error('the client left'));
  const unwatch = onAbort(closed, () => wanted.abort(closed.reason));
  client.once('close', onGone);
  try {
    return await dialStream(dialer, { ...to }, { signal: wanted.signal, allowHalfOpen: true });
  } catch (error) {
    if (!wanted.signal.aborted) report(dialFailure(to, error));
    throw error;
  } finally {
    unwatch();
    client.off('close', onGone);
  }
}

/** Gives nothing for a client that hung up. Node reports a certificate that it has refused as a hang-up too. */
function handshakeFailure(cause: Error, socket: TLSSocket): TunnelError | undefined {
  const refusal = socket.authorizationError as Error | string | null;
  if (refusal) return new TunnelError('auth', `refused a client's certificate: ${messageOf(refusal)}`);
  if (codeOf(cause) === 'ECONNRESET') return undefined;
  return new TunnelError(
    'protocol',
    `a client's TLS handshake failed: ${codeOf(cause) ?? messageOf(cause)}`,
    { cause },
  );
}

function secureServer(
  tls: TlsOptions,
  sockets: OpenSockets,
  accept: (socket: Socket) => void,
  report: OnError,
): Server {
  try {
    // Half-open only after the handshake, or a client that hangs up during it would stay until the deadline.
    return createTlsServer({ handshakeTimeout: GREETING_MS, ...tls, ...SOCKET_OPTIONS, allowHalfOpen: false })
      .on('connection', (transport: Socket) => sockets.add(transport))
      .on('secureConnection', (socket) => {
        socket.allowHalfOpen = true;
        accept(socket);
        sockets.delete(transportOf(socket));
      })
      .on('tlsClientError', (error, socket) => {
        log(`a client's TLS handshake failed: ${messageOf(error)}`);
        const failure = handshakeFailure(error, socket);
        if (failure) report(failure);
        // Node only reports a handshake that timed out, and leaves it open.
        socket.destroy();
      });
  } catch (error) {
    throw optionError('tls', `cannot be used: ${messageOf(error)}`, error);
  }
}

/** A client whose `serve` rejects is reset. */
export async function listenLocally<At>(
  dialer: Dialer,
  { at, tls, onError }: { at: Endpoint; tls?: TlsOptions; onError: OnError },
  serve: (client: Client) => Promise<void>,
): Promise<BoundListener<BoundAddress<At>>> {
  const sockets = new OpenSockets();
  const { signal } = sockets;
  const report = sockets.untilCut(onError);

  const accept = (socket: Socket): void => {
    sockets.add(socket);
    const connectTo = async (to: Endpoint, accepted?: Buffer): Promise<void> => {
      const target = await dialFor({ socket, signal, report }, dialer, to);
      sockets.add(target);
      if (accepted) {
        socket.write(accepted);
        noteSent(socket, accepted.length);
      }
      splice(socket, target, cutReporter(to, target, report));
    };
    serve({ socket, signal, report, connectTo }).catch((error: unknown) => {
      log(`reset a client: ${messageOf(error)}`);
      cut(socket);
    });
  };

  const server = tls ? secureServer(tls, sockets, accept, report) : createServer(SOCKET_OPTIONS, accept);
  const address = await bind(server, at);
  server.on('error', (error) => log(`${formatAddress(address)} could not accept: ${messageOf(error)}`));
  log(`listening on ${formatAddress(address)}`);

  return boundListener({
    address,
    async close(options) {
      const drainMs = drainMsOf(options);
      if (server.listening) server.close();
      await sockets.drain(drainMs);
    },
  }) as BoundListener<BoundAddress<At>>;
}
