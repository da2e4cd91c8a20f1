import http from 'node:http';
import https from 'node:https';
import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { parseAddress, type Endpoint } from '../core/address.js';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { checkNodeOptions, openPlain, openSecure } from './connection.js';
import { checkKeptSockets } from './kept-sockets.js';

function targetOf({ socketPath, host, port }: http.ClientRequestArgs): Endpoint {
  return parseAddress('the target', socketPath ? { path: socketPath } : { host, port: Number(port) });
}

/**
 * When a socket fails, Node ends a response that has no length as though it were whole, and tells only the
 * request. It has no public way from a socket to its response.
 */
function fail(socket: Socket, error: Error): void {
  const response = (socket as { _httpMessage?: { res?: http.IncomingMessage | null } | null })._httpMessage
    ?.res;
  if (response && !response.complete) response.destroy(error);
  socket.destroy(error);
}

/** Node leaves `timeout` to net.connect, which is not called here. */
function withTimeout(socket: Socket, { timeout }: http.ClientRequestArgs): Socket {
  return timeout ? socket.setTimeout(timeout) : socket;
}

type Created = (error: Error | null, socket: Socket) => void;

/** A request that waited for a free socket opens its own inside an event, where a throw would be uncaught. */
function create(open: () => Socket, created: Created | undefined): Socket | undefined {
  try {
    return open();
  } catch (error) {
    if (!created) throw error;
    (created as (error: unknown) => void)(error);
    return undefined;
  }
}

/** An agent for node:http, and for clients that take one, whose connections go through the dialer. */
export function httpAgent(dialer: Dialer, options?: http.AgentOptions): http.Agent {
  checkDialer('dialer', dialer);
  const given = checkNodeOptions('the options of httpAgent', options);
  const agent = new http.Agent({ ...given, keepAlive: given?.keepAlive ?? true });
  agent.createConnection = (request, created) =>
    create(() => withTimeout(openPlain(dialer, targetOf(request), fail), request), created);
  return checkKeptSockets(agent);
}

/** The same for node:https. TLS runs from here to the target, and checks the target's own name. */
export function httpsAgent(dialer: Dialer, options?: https.AgentOptions): https.Agent {
  checkDialer('dialer', dialer);
  const given = checkNodeOptions('the options of httpsAgent', options);
  const agent = new https.Agent({ ...given, keepAlive: given?.keepAlive ?? true });
  // Node's own keeps the cache of TLS sessions.
  const startTls = agent.createConnection.bind(agent) as (options: object) => TLSSocket;
  agent.createConnection = (request, created) =>
    create(() => {
      const secure = openSecure(dialer, targetOf(request), fail, (socket) =>
        startTls({ ...request, socket }),
      );
      return withTimeout(secure, request);
    }, created);
  return checkKeptSockets(agent);
}
