// Listeners, here or on a host, that hand over each client and drain them when they close.
import { once } from 'node:events';
import { connect, createServer, type Server, Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { createServer as createTlsServer, type TlsOptions, type TLSSocket } from 'node:tls';
import { onAbort } from '../core/abort.js';
import { type Address, type BoundAddress, formatAddress, type Endpoint } from '../core/address.js';
import { ignore } from '../core/callback.js';
import { optionError } from '../core/check.js';
import {
  type BoundListener,
  boundListener,
  type Dialer,
  dialStream,
  drainOf,
  ENDLESS_DRAIN,
} from '../core/dialer.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import { formatMs } from '../core/text.js';
import { settleAll, within } from '../core/time/deadline.js';
import { bind, type LocalAddress } from './bind.js';
import { dialFailure, type OnError } from './client-errors.js';
import { GREETING_MS } from './greeting.js';
import { OpenSockets } from './open-sockets.js';
import { cut, noteSent, transportOf } from './reset.js';
import { splice } from './splice.js';

const log = logger('proxy');

/** Keepalive finds a client that vanished, which would hold its channel for ever. */
const SOCKET_OPTIONS = {
  allowHalfOpen: true,
  noDelay: true,
  keepAlive: true,
  keepAliveInitialDelay: 60_000,
} as const;

/** A tunnel, or `pool.host(name)`. */
export interface ListeningHost {
  listen(at: Address | number, onSocket: (socket: Duplex) => void): Promise<BoundListener>;
}

export interface Client {
  socket: Duplex & { bytesRead?: number; remoteAddress?: string };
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
  const onGone = (): void => {
    // A remote listener's client goes with its tunnel.
    const { errored } = client;
    if (errored instanceof TunnelError && errored.reason !== 'closed') report(errored);
    wanted.abort(new Error('the client left'));
  };
  const unwatch = onAbort(closed, () => wanted.abort(closed.reason));
  // Bun lets a new client's bytes flow to nobody, unless something listens for `readable`.
  client.once('close', onGone).on('readable', ignore);
  try {
    return await dialStream(dialer, { ...to }, { signal: wanted.signal, allowHalfOpen: true });
  } catch (error) {
    if (!wanted.signal.aborted) report(dialFailure(to, error));
    throw error;
  } finally {
    unwatch();
    client.off('close', onGone).off('readable', ignore);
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

function secureServer(tls: TlsOptions, sockets: OpenSockets, accept: (socket: Socket) => void): Server {
  try {
    // Half-open only after the handshake, or a client that hangs up during it would stay until the deadline.
    return createTlsServer({ handshakeTimeout: GREETING_MS, ...tls, ...SOCKET_OPTIONS, allowHalfOpen: false })
      .on('connection', (transport: Socket) => sockets.add(transport))
      .on('secureConnection', (socket) => {
        accept(socket);
        sockets.delete(transportOf(socket));
      })
      .on('tlsClientError', (error, socket) => {
        log(`a client's TLS handshake failed: ${messageOf(error)}`);
        const failure = handshakeFailure(error, socket);
        if (failure) sockets.report(failure);
        // Node only reports a handshake that timed out, and leaves it open.
        socket.destroy();
      });
  } catch (error) {
    throw optionError('tls', `cannot be used: ${messageOf(error)}`, error);
  }
}

/** A client for which it rejects is reset. */
type Serve = (client: Client) => Promise<void>;

function serveOne(socket: Duplex, dialer: Dialer, sockets: OpenSockets, serve: Serve): void {
  const { signal, report } = sockets;
  socket.allowHalfOpen = true;
  sockets.add(socket);
  const connectTo = async (to: Endpoint, accepted?: Buffer): Promise<void> => {
    const target = await dialFor({ socket, signal, report }, dialer, to);
    sockets.add(target, socket instanceof Socket ? socket : undefined);
    if (!(socket instanceof Socket) && target instanceof Socket) sockets.add(socket, target);
    if (accepted) {
      socket.write(accepted);
      noteSent(socket, accepted.length);
    }
    splice(socket, target, to, report);
  };
  serve({ socket, signal, report, connectTo }).catch((error: unknown) => {
    log(`reset a client: ${messageOf(error)}`);
    cut(socket);
  });
}

interface LocalOptions {
  at: LocalAddress;
  tls?: TlsOptions;
  onError: OnError;
  /** Is given the server of each address, once all of them listen. */
  onBound?: (servers: Server[]) => void;
}

export async function listenLocally<At>(
  dialer: Dialer,
  { at, tls, onError, onBound }: LocalOptions,
  serve: Serve,
): Promise<BoundListener<BoundAddress<At>>> {
  const sockets = new OpenSockets(onError);
  const accept = (socket: Socket): void => serveOne(socket, dialer, sockets, serve);
  const bound = await bind(
    () => (tls ? secureServer(tls, sockets, accept) : createServer(SOCKET_OPTIONS, accept)),
    at,
  );
  log(`listening on ${formatAddress(bound.address)}`);
  onBound?.(bound.servers);

  return boundListener({
    address: bound.address,
    async close(options) {
      const limit = drainOf(options);
      bound.stop();
      await sockets.drain(limit);
    },
  }) as BoundListener<BoundAddress<At>>;
}

/** Connects from this machine. */
function directDialer(connectMs: number): Dialer {
  const late = (): Error =>
    new TunnelError('timeout', `no connection within ${formatMs(connectMs)}`, { phase: 'connect' });
  return {
    async dial(to, { signal } = {}) {
      const socket = connect({ ...(to as Endpoint), ...SOCKET_OPTIONS });
      try {
        await within(connectMs, signal as AbortSignal, once(socket, 'connect'), late);
        return socket;
      } catch (error) {
        socket.destroy();
        throw error;
      }
    },
  };
}

/** Its clients' targets are reached from this machine, each within `connectMs`. */
export async function listenRemotely<At>(
  remote: ListeningHost,
  { at, connectMs, onError }: { at: Endpoint | number; connectMs: number; onError: OnError },
  serve: Serve,
): Promise<BoundListener<BoundAddress<At>>> {
  const sockets = new OpenSockets(onError);
  const dialer = directDialer(connectMs);
  const listener = await remote.listen(at, (socket) => serveOne(socket, dialer, sockets, serve));

  return boundListener({
    address: listener.address,
    async close(options) {
      // The host's listener only stops accepting. Its own drain would cut what the targets have written.
      await settleAll([sockets.drain(drainOf(options)), listener.close({ drainMs: ENDLESS_DRAIN.ms })]);
    },
  }) as BoundListener<BoundAddress<At>>;
}
