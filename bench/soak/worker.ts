// The process of the soak's pool and its load.
import type { Agent } from 'node:http';
import type { Duplex } from 'node:stream';
import { createPool, TunnelError } from 'tunnelpool';
import type { TunnelPool, TunnelSocket } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import type { Login } from '../clients/client.js';
import { loginOptions, replicas } from '../clients/tunnelpool.js';
import { serve } from '../rig/serve.js';
import { LOOPBACK } from '../rig/sockets.js';
import { now, Overdue, sleep, within } from '../rig/time.js';
import { descriptors, heldBytes, MIB } from '../rig/usage.js';
import { httpRequest, KeptSocket } from './kept-sockets.js';
import { Random } from './random.js';
import { PATIENCE_MS, transfer, TRICKLE_BYTES_PER_MS } from './streams.js';
import type { Ending, Order } from './streams.js';
import { record, recordCut, recordDial, RESUME_FOR_MS, tally } from './tally.js';
import type { Tally, Use } from './tally.js';

const STREAMS_PER_SECOND = 50;
const MOST_STREAMS = 500;
const LONGEST_TRICKLE_MS = 20_000;
/** How many callers keep a socket, and how many more share the agent. */
const CALLERS = 8;

/** A short `idleMs`, so that tunnels come and go all through the run. */
const TUNNELS = { min: 2, max: 4, idleMs: 2000 };

interface Ports {
  streams: number;
  web: number;
}

const running = new Set<Promise<void>>();
let pool: TunnelPool;
let agent: Agent;
let ports: Ports;
let resumes = false;
let randoms: { streams: Random; exchanges: Random[]; requests: Random[] };

function track(work: Promise<void>): void {
  const tracked = work.finally(() => running.delete(tracked));
  running.add(tracked);
}

function draw(random: Random, kind: Order['kind'], mostBytes: number): Order {
  return {
    kind,
    bytes: random.between(1, mostBytes),
    seed: random.between(1, 2 ** 31),
    readAfterMs: random.next() < 0.1 ? random.between(10, 2000) : 0,
    abandons: random.next() < 0.05,
  };
}

/** Mostly a moment, and now and then long enough for a socket to count as idle. */
const rest = (random: Random, endsAt: number): Promise<void> =>
  sleep(Math.max(0, Math.min(random.between(1, 3000), endsAt - now())));

function watch(socket: Duplex): void {
  if (resumes) recordCut(socket);
}

async function dial(use: Use): Promise<TunnelSocket | undefined> {
  try {
    const socket = await within(PATIENCE_MS, 'a dial', pool.dial({ host: LOOPBACK, port: ports.streams }));
    watch(socket);
    return socket;
  } catch (error) {
    if (error instanceof Overdue) record(use, 'hung');
    else if (!(error instanceof TunnelError)) throw error;
    return undefined;
  }
}

async function runStream(order: Order): Promise<void> {
  const socket = await dial('stream');
  if (socket) record('stream', await transfer(socket, order), order, socket.via);
}

/** Starts streams on a schedule, so that those stuck on a faulty host do not thin the load. */
async function startStreams(random: Random, endsAt: number): Promise<void> {
  while (now() < endsAt) {
    await sleep(1000 / STREAMS_PER_SECOND);
    const trickleMs = Math.max(1, Math.min(LONGEST_TRICKLE_MS, endsAt - now()));
    const order =
      random.next() < 0.1
        ? draw(random, 'trickle', trickleMs * TRICKLE_BYTES_PER_MS)
        : draw(random, random.pick(['download', 'echo']), 8 * MIB);
    if (running.size < MOST_STREAMS) track(runStream(order));
    tally.mostTunnels = Math.max(tally.mostTunnels, ...pool.status().map(({ tunnels }) => tunnels));
  }
}

/** Uses one socket until it fails, and then the next. */
async function keepExchanging(random: Random, endsAt: number): Promise<void> {
  while (now() < endsAt) {
    const socket = await dial('exchange');
    if (!socket) {
      await rest(random, endsAt);
      continue;
    }
    const kept = new KeptSocket(socket);
    let ending: Ending;
    do {
      const order = { bytes: random.between(1, MIB / 4), seed: random.between(1, 2 ** 31) };
      ending = await kept.exchange(order);
      record('exchange', ending, order, socket.via);
      if (ending === 'whole') await rest(random, endsAt);
    } while (ending === 'whole' && now() < endsAt);
    const failure = kept.close();
    if (failure && ending === 'whole') record('exchange', failure, {}, socket.via);
  }
}

async function keepRequesting(random: Random, endsAt: number): Promise<void> {
  while (now() < endsAt) {
    const order = draw(random, 'download', MIB);
    record('request', await httpRequest(agent, ports.web, order, watch), order);
    await rest(random, endsAt);
  }
}

const openSockets = (): number => pool.status().reduce((sum, { sockets }) => sum + sockets, 0);

const api = {
  start(login: Login, hosts: string[], targetPorts: Ports, seed: number, resume: boolean): Promise<void> {
    resumes = resume;
    ports = targetPorts;
    const callers = (name: string): Random[] =>
      Array.from({ length: CALLERS }, (_, at) => new Random(seed, `${name} ${at}`));
    randoms = {
      streams: new Random(seed, 'streams'),
      exchanges: callers('exchanges'),
      requests: callers('requests'),
    };
    const target = { host: LOOPBACK, port: ports.streams };
    pool = createPool({
      ...loginOptions(login),
      hosts: replicas(hosts),
      tunnels: TUNNELS,
      resume: resume && { forMs: RESUME_FOR_MS },
      healthCheck: {
        probe: async ({ dialer, signal }) => (await dialer.dial(target, { signal })).destroy(),
        intervalMs: 5000,
      },
    });
    pool.on('dial', recordDial).on('pause', ({ paused }) => paused || tally.resumes++);
    agent = httpAgent(pool);
    return pool.ready({ count: hosts.length });
  },

  update: (hosts: string[]): void => pool.update(replicas(hosts)),

  load(ms: number): Promise<void> {
    const endsAt = now() + ms;
    for (const random of randoms.exchanges) track(keepExchanging(random, endsAt));
    for (const random of randoms.requests) track(keepRequesting(random, endsAt));
    return startStreams(randoms.streams, endsAt);
  },

  /** Waits until every use is over, every socket is closed and every host is back. */
  async settle(hosts: number): Promise<Tally> {
    await Promise.all(running);
    agent.destroy();
    await pool.ready({ count: hosts, timeoutMs: PATIENCE_MS });
    await sleep(500);
    for (const endsAt = now() + PATIENCE_MS; openSockets() > 0 && now() < endsAt;) await sleep(100);
    tally.strandedSockets = Math.max(tally.strandedSockets, openSockets());
    return tally;
  },

  usage: async () => ({ bytes: await heldBytes(), descriptors: descriptors() }),
  close: (): Promise<void> => within(PATIENCE_MS, 'close()', pool.close()),
};

export type Worker = typeof api;
serve(api);
