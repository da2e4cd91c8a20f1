// A client with several hosts. tunnelpool has them in one pool. A peer has a tunnel to each, and they take turns.
import http from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { createPool } from 'tunnelpool';
import type { HostOptions } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { createDispatcher } from 'tunnelpool/undici';
import { Agent } from 'undici';
import type { Dispatcher } from 'undici';
import type { Client, Open, Route } from '../../clients/client.js';
import { loginOptions, replicas } from '../../clients/tunnelpool.js';
import { LOOPBACK } from '../../rig/sockets.js';
import { sleep } from '../../rig/time.js';

/** tunnelpool's default. */
export const DRAIN_MS = 5000;

export type Dial = Client['dial'];

export interface Fleet {
  dial: Dial;
  /** A keep-alive agent whose connections go through the fleet. */
  agent: http.Agent;
  /** The same for undici. */
  dispatcher: Dispatcher;
  /** Takes the first host out of service. */
  removeFirst(): void;
  /** Logs in to the first host anew, and then gives up its old tunnel. */
  rotateFirst(): Promise<void>;
  /** Connects one more host, and gives a way to dial through that host alone. */
  add(route: Route): Promise<Dial>;
}

export type Routes = [Route, ...Route[]];

export async function poolFleet(routes: Routes): Promise<Fleet> {
  const [first] = routes;
  const target = { host: LOOPBACK, port: first.targetPort };
  const hosts: HostOptions[] = replicas(routes.map(({ port }) => `${LOOPBACK}:${port}`));
  const pool = createPool({
    ...loginOptions(first),
    hosts,
    ...(first.impatient && { keepalive: { replacedMs: 500 } }),
  });
  await pool.ready({ count: hosts.length });
  return {
    dial: () => pool.dial(target),
    agent: httpAgent(pool),
    dispatcher: createDispatcher(pool),
    removeFirst: () => pool.update(hosts.slice(1)),
    rotateFirst: () => pool.reconnect(`${LOOPBACK}:${first.port}`),
    add(route) {
      const name = `host-${hosts.length}`;
      const { auth } = loginOptions(route);
      hosts.push({ name, host: LOOPBACK, port: route.port, auth });
      pool.update(hosts);
      return Promise.resolve(() => pool.host(name).dial(target));
    },
  };
}

/** An agent calls these on its sockets, and a channel of ssh2 lacks them. */
function asSocket(stream: Duplex): Duplex {
  const methods = ['setKeepAlive', 'setNoDelay', 'setTimeout', 'ref', 'unref'];
  const lacking = methods.filter((name) => !(name in stream));
  return Object.assign(stream, Object.fromEntries(lacking.map((name) => [name, () => stream])));
}

export async function peerFleet(open: Open, routes: Routes): Promise<Fleet> {
  const clients: Client[] = [];
  async function add(route: Route): Promise<Dial> {
    const client = await open(route);
    clients.push(client);
    return client.dial;
  }
  for (const route of routes) await add(route);

  let dials = 0;
  const dial: Dial = () => (clients[dials++ % clients.length] as Client).dial();
  const agent = new http.Agent({ keepAlive: true });
  agent.createConnection = (_, created) => {
    dial().then((stream) => created?.(null, asSocket(stream)), created as (error: Error) => void);
    return undefined;
  };
  const dispatcher = new Agent({
    connect(_, done) {
      dial().then(
        // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- undici needs only a stream.
        (stream) => done(null, asSocket(stream) as Socket),
        (error: unknown) => done(error as Error, null),
      );
    },
  });
  // A peer has no drain. So its old tunnel gets no more dials, and is closed when tunnelpool would cut its own.
  const retire = ([old]: Client[]): void => void sleep(DRAIN_MS).then(() => old?.close());
  return {
    dial,
    agent,
    dispatcher,
    add,
    removeFirst: () => retire(clients.splice(0, 1)),
    rotateFirst: () => open(routes[0]).then((fresh) => retire(clients.splice(0, 1, fresh))),
  };
}
