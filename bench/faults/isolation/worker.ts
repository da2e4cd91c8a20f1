// The process of one trial: a caller with no deadline and no retry of its own, using one client.
import { get } from 'node:http';
import type { IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import { finished } from 'node:stream/promises';
import type { Route } from '../../clients/client.js';
import { dialAndRequest, ECHO, exchange } from '../../rig/requests.js';
import { serve } from '../../rig/serve.js';
import { LOOPBACK } from '../../rig/sockets.js';
import { opener, requestUntilServed, served } from '../caller.js';
import type { ClientName, Seen } from '../outcome.js';
import { routedPool } from './crowd.js';
import type { Crowd } from './crowd.js';
import { peerFleet, poolFleet } from './fleet.js';
import type { Dial, Fleet, Routes } from './fleet.js';
import { onSchedule, slowestBeside } from './load.js';
import type { Schedule, Timed } from './load.js';

let fleet: Fleet;
let kept: Duplex;

/** The listener that `exchange` leaves behind is for an error after the reply, and one of them is enough. */
const query = (socket: Duplex): Promise<Buffer> => exchange(socket.removeAllListeners('error'), ECHO);

async function workingSocket(dial: Dial): Promise<Duplex> {
  const socket = await dial();
  await query(socket);
  return socket;
}

async function httpRequest(port: number): Promise<void> {
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    get({ host: LOOPBACK, port, agent: fleet.agent }, resolve).on('error', reject);
  });
  await finished(response.resume());
}

const api = {
  ready: (): void => undefined,

  async open(name: ClientName, routes: Routes): Promise<void> {
    fleet = await (name === 'tunnelpool' ? poolFleet(routes) : peerFleet(opener(name, true), routes));
  },

  httpRequests: (port: number, schedule: Schedule): Promise<Timed[]> =>
    onSchedule(schedule, () => httpRequest(port)),

  gatewayRequests: (port: number, method: string, schedule: Schedule): Promise<Timed[]> =>
    onSchedule(schedule, async () => {
      const request = { origin: `http://${LOOPBACK}:${port}`, path: '/', method };
      await (
        await fleet.dispatcher.request({ ...request, body: method === 'POST' ? 'x' : null })
      ).body.text();
    }),

  removeFirst: (): void => fleet.removeFirst(),

  rotateFirst: (): Promise<void> => fleet.rotateFirst(),

  socketsInAgent: (): number => Object.values(fleet.agent.freeSockets).flat().length,

  /** Each dial makes a request and keeps its socket. */
  dials: (schedule: Schedule): Promise<Timed[]> => onSchedule(schedule, () => workingSocket(fleet.dial)),

  requestUntilServed: (): ReturnType<typeof requestUntilServed> => requestUntilServed(fleet.dial),

  async keepSocket(): Promise<void> {
    kept = await workingSocket(fleet.dial);
  },

  query: (): Promise<Seen> => served(query(kept)),

  /** The slowest echo on the kept socket, while another host connects and serves a request. */
  echoBesideHost: (route: Route): Promise<number> =>
    slowestBeside(
      () => query(kept),
      async () => dialAndRequest(await fleet.add(route)),
    ),

  async echoBesideCrowd(route: Route, crowd: Crowd): Promise<number> {
    const pool = routedPool(route);
    const socket = await workingSocket(pool.dial);
    return slowestBeside(
      () => query(socket),
      () => pool.gather(crowd),
    );
  },
};

export type Worker = typeof api;
serve(api);
