// The process of the soak's pool and its load.
import { createPool, TunnelError } from 'tunnelpool';
import type { TunnelPool } from 'tunnelpool';
import type { Login } from '../clients/client.js';
import { loginOptions } from '../clients/tunnelpool.js';
import { serve } from '../rig/serve.js';
import { LOOPBACK } from '../rig/sockets.js';
import { now, Overdue, sleep, within } from '../rig/time.js';
import { descriptors, heldBytes, MIB } from '../rig/usage.js';
import { Random } from './random.js';
import { transfer } from './streams.js';
import type { Ending, Order } from './streams.js';

/** Three times the longest that the pool's defaults let a caller wait. */
const PATIENCE_MS = 90_000;
const STREAMS_PER_SECOND = 50;
const MOST_STREAMS = 500;

export interface Tally {
  endings: Record<Ending, number>;
  /** By the error's reason. */
  failedDials: Record<string, number>;
  slowestDialMs: number;
  wholeBytes: number;
  /** The first few streams that broke a guarantee. */
  offences: string[];
}

const tally: Tally = {
  endings: { whole: 0, abandoned: 0, 'cut with an error': 0, 'silently short': 0, wrong: 0, hung: 0 },
  failedDials: {},
  slowestDialMs: 0,
  wholeBytes: 0,
  offences: [],
};
const running = new Set<Promise<void>>();
let pool: TunnelPool;
let target: { host: string; port: number };
let random: Random;

function record(ending: Ending, order: Order, via: string): void {
  tally.endings[ending]++;
  if (ending === 'whole') tally.wholeBytes += order.bytes;
  if (['silently short', 'wrong', 'hung'].includes(ending) && tally.offences.length < 20)
    tally.offences.push(`${new Date().toISOString()} ${ending}, via ${via}: ${JSON.stringify(order)}`);
}

async function runStream(order: Order): Promise<void> {
  const startedAt = now();
  try {
    const socket = await within(PATIENCE_MS, 'a dial', pool.dial(target));
    tally.slowestDialMs = Math.max(tally.slowestDialMs, now() - startedAt);
    record(await transfer(socket, order, PATIENCE_MS), order, String(socket.via));
  } catch (error) {
    if (error instanceof Overdue) record('hung', order, 'no host');
    else if (error instanceof TunnelError)
      tally.failedDials[error.reason] = (tally.failedDials[error.reason] ?? 0) + 1;
    else throw error;
  }
}

const api = {
  start(login: Login, hosts: string[], targetPort: number, seed: number): Promise<void> {
    target = { host: LOOPBACK, port: targetPort };
    random = new Random(seed, 'streams');
    pool = createPool({
      ...loginOptions(login),
      hosts,
      healthCheck: {
        probe: async ({ dialer, signal }) => (await dialer.dial(target, { signal })).destroy(),
        intervalMs: 5000,
      },
    });
    return pool.ready({ count: hosts.length });
  },

  update: (hosts: string[]): void => pool.update(hosts),

  /** Starts streams on a schedule, so that those stuck on a faulty host do not thin the load. */
  async load(ms: number): Promise<void> {
    for (const endsAt = now() + ms; now() < endsAt;) {
      await sleep(1000 / STREAMS_PER_SECOND);
      const order: Order = {
        kind: random.pick(['download', 'echo']),
        bytes: random.between(1, 8 * MIB),
        seed: random.between(1, 2 ** 31),
        readAfterMs: random.next() < 0.1 ? random.between(10, 2000) : 0,
        abandons: random.next() < 0.05,
      };
      if (running.size >= MOST_STREAMS) continue;
      const stream = runStream(order).finally(() => running.delete(stream));
      running.add(stream);
    }
  },

  /** Waits until every stream is over and every host is back. */
  async settle(hosts: number): Promise<Tally> {
    await Promise.all(running);
    await pool.ready({ count: hosts, timeoutMs: PATIENCE_MS });
    await sleep(500);
    return tally;
  },

  usage: async () => ({ bytes: await heldBytes(), descriptors: descriptors() }),
  close: (): Promise<void> => within(PATIENCE_MS, 'close()', pool.close()),
};

export type Worker = typeof api;
serve(api);
