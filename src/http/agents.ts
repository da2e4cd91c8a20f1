import type http from 'node:http';
import https from 'node:https';
import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { nodeHttp } from '../core/node-http.js';
import { checkCall, openPlain, openSecure, targetOf } from './connection.js';
import { checkKeptSockets, closeOnDrain } from './kept-sockets.js';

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

/** Node would speak to the target as to a proxy, or leave the tunnel. A falsy `proxyEnv` also keeps the environment's out. */
function agentOptions<Given extends http.AgentOptions>(given: Given | undefined): Given {
  return { ...given, keepAlive: given?.keepAlive ?? true, proxyEnv: false } as unknown as Given;
}

/** Makes `open` the agent's only way to connect. */
function connectBy<Agent extends http.Agent>(
  agent: Agent,
  open: (request: http.ClientRequestArgs) => Socket,
): Agent {
  agent.createConnection = (request, created) => {
    try {
      const socket = open(request);
      closeOnDrain(agent, socket);
      // Node leaves `timeout` to net.connect, which is not called here.
      return request.timeout ? socket.setTimeout(request.timeout) : socket;
    } catch (error) {
      // A request that waited for a free socket opens its own inside an event, where a throw would be uncaught.
      if (!created) throw error;
      (created as (error: unknown) => void)(error);
      return undefined;
    }
  };
  return checkKeptSockets(agent);
}

/** An agent for node:http, and for clients that take one, whose connections go through the dialer. */
export function httpAgent(dialer: Dialer, options?: http.AgentOptions): http.Agent {
  checkDialer('dialer', dialer);
  checkCall('httpAgent', 'the options of httpAgent', options);
  return connectBy(new (nodeHttp().Agent)(agentOptions(options)), (request) =>
    openPlain(dialer, targetOf(request), fail),
  );
}

/** The same for node:https. TLS runs from here to the target, and checks the target's own name. */
export function httpsAgent(dialer: Dialer, options?: https.AgentOptions): https.Agent {
  checkDialer('dialer', dialer);
  checkCall('httpsAgent', 'the options of httpsAgent', options);
  const agent = new https.Agent(agentOptions(options));
  // Node's own keeps the cache of TLS sessions.
  const startTls = agent.createConnection.bind(agent) as (options: object) => TLSSocket;
  return connectBy(agent, (request) =>
    openSecure(dialer, targetOf(request), fail, (socket) => startTls({ ...request, socket })),
  );
}
