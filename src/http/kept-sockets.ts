// Node's agent hands a request any socket that it has kept, although its tunnel may have died since, or be draining.
import { isPromise } from 'node:util/types';
import type http from 'node:http';
import type { Duplex } from 'node:stream';
import type { HttpSocket, Tunneled } from './connection.js';

type Kept = Duplex & Partial<Tunneled>;

/** Every request enters an agent here. Node's types leave it out. */
interface Entrance {
  addRequest(request: http.ClientRequest, options: http.ClientRequestArgs): void;
}

function keptFor(agent: http.Agent, { host, port }: http.ClientRequestArgs): Kept[] {
  const origin = `${host ?? 'localhost'}:${port ?? ''}:`;
  return Object.entries(agent.freeSockets).flatMap(
    ([name, sockets]) => (name.startsWith(origin) && sockets) || [],
  );
}

/** Left to itself, the agent would still offer a destroyed socket until that has emitted `close`. */
function drop(socket: Duplex): void {
  socket.destroy().emit('agentRemove');
}

/** Drops the sockets of silent and draining tunnels. Gives a promise for each whose tunnel has to answer a ping first. */
function weed(sockets: Kept[]): Promise<unknown>[] {
  return sockets.flatMap((socket) => {
    const verdict = socket.confirmAlive?.() ?? true;
    if (verdict === false) drop(socket);
    return isPromise(verdict) ? verdict : [];
  });
}

/** Node reports on a request only once its agent has answered, so an abort or a throw meanwhile is an answer too. */
function afterPings(request: http.ClientRequest, pings: Promise<unknown>[], add: () => void): void {
  const withoutSocket = request.onSocket.bind(request) as (socket?: Duplex, error?: unknown) => void;
  const destroy = request.destroy.bind(request);
  const destroyed = new Promise<void>((resolve) => {
    request.destroy = (error) => (resolve(), destroy(error));
  });
  Promise.race([Promise.all(pings), destroyed])
    .then(() => (request.destroyed ? withoutSocket() : add()))
    .catch((error: unknown) => withoutSocket(undefined, error));
}

/** Once it is draining, closes a new socket of the agent's as soon as that has no request. */
export function closeOnDrain(agent: http.Agent, socket: Kept): void {
  socket.once('draining', () => {
    if (Object.values(agent.freeSockets).some((kept) => kept?.includes(socket as HttpSocket))) drop(socket);
  });
  // This comes before the agent's own listener, which would hand it to a request that waits.
  socket.on('free', () => socket.draining && socket.destroy());
}

/** Makes an agent reuse a socket only if its tunnel lives, and dial anew otherwise. */
export function checkKeptSockets<Agent extends http.Agent>(agent: Agent): Agent {
  const entrance = agent as unknown as Entrance;
  const add = entrance.addRequest.bind(agent);
  entrance.addRequest = (request, options) => {
    // Node does this itself for a socket that has a handle.
    request.once('socket', (socket: Kept) => socket.adoptContext?.());
    const pings = weed(keptFor(agent, options));
    const addAfterWeeding = (): void => {
      void weed(keptFor(agent, options));
      add(request, options);
    };
    if (pings.length === 0) add(request, options);
    else afterPings(request, pings, addAfterWeeding);
  };
  return agent;
}
