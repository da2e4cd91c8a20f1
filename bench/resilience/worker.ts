// The process of one pool, which the scenarios drive and measure.
import { writeFileSync } from 'node:fs';
import type { LookupFunction } from 'node:net';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import type { Duplex } from 'node:stream';
import { createPool } from 'tunnelpool';
import type { Host, PoolOptions, TunnelError, TunnelPool } from 'tunnelpool';
import type { Login } from '../clients/client.js';
import { loginOptions, replicas } from '../clients/tunnelpool.js';
import { dialAndRequest, ECHO, exchange, request } from '../rig/requests.js';
import { serve } from '../rig/serve.js';
import { ignore, LOOPBACK } from '../rig/sockets.js';
import { now, sleep } from '../rig/time.js';
import { cpuMs, descriptors, heldBytes } from '../rig/usage.js';

export interface Pause {
  kind: 'SIGSTOP' | 'blocked loop';
  ms: number;
  /** Written just before the pause, when no message could be relied on to leave. */
  markerFile: string;
}

export interface Setup {
  login: Login;
  targetPort: number;
  hosts: Host[];
  keepalive?: PoolOptions['keepalive'];
  probeIntervalMs?: number;
  /** For the two points that pass too quickly to be hit from outside. */
  pauseAt?: Pause & { point: 'resolve' | 'connect' };
}

export interface Dialled {
  startedAt: number;
  ms: number;
  via?: string;
  error?: string;
}

let started: { pool: TunnelPool; dial: () => ReturnType<TunnelPool['dial']> } | undefined;
let download: Promise<void> | undefined;
let timedOutAttempts = 0;
/** Anything for which the pool blamed a host. */
const blame = new Set<string>();
const held: Duplex[] = [];

function current(): NonNullable<typeof started> {
  if (!started) throw new Error('no pool has been started');
  return started;
}

function pause({ kind, ms, markerFile }: Pause): void {
  writeFileSync(markerFile, '');
  if (kind === 'SIGSTOP') process.kill(process.pid, 'SIGSTOP');
  else Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

function pausingLookup(pauseAt: NonNullable<Setup['pauseAt']>): LookupFunction {
  let isFirst = true;
  return (_, { all }, callback) => {
    const point = isFirst && pauseAt.point;
    isFirst = false;
    const answer = (): void => callback(null, all ? [{ address: LOOPBACK, family: 4 }] : LOOPBACK, 4);
    // After a pause in an immediate, overdue timers run before the awaited result is seen: the hardest order.
    setImmediate(() => {
      if (point !== 'resolve') {
        answer();
        return;
      }
      pause(pauseAt);
      setTimeout(answer, 20);
    });
    if (point === 'connect') setImmediate(pause, pauseAt);
  };
}

function start({ login, targetPort, hosts, keepalive, probeIntervalMs, pauseAt }: Setup): void {
  const target = { host: LOOPBACK, port: targetPort };
  const options: PoolOptions = { ...loginOptions(login), hosts: replicas(hosts), keepalive };
  if (pauseAt) options.lookup = pausingLookup(pauseAt);
  if (probeIntervalMs)
    options.healthCheck = {
      probe: ({ dialer, signal }) => dialAndRequest(() => dialer.dial(target, { signal })),
      intervalMs: probeIntervalMs,
      failures: 1,
    };
  const pool = createPool(options);
  pool.on('attempt', ({ error }) => {
    if (error?.reason === 'timeout') timedOutAttempts++;
    if (error) blame.add(`${error.reason} in ${String(error.phase)}`);
  });
  pool.on('state', ({ from, to, error }) => {
    if (from === 'ready') blame.add(error ? error.reason : to);
  });
  started = { pool, dial: () => pool.dial(target) };
}

async function timedDial(): Promise<Dialled> {
  const startedAt = now();
  try {
    const socket = await current().dial();
    socket.on('error', ignore).destroy();
    return { startedAt, ms: now() - startedAt, via: socket.via };
  } catch (error) {
    // That is a mistake in the benchmark, and no result.
    if ((error as TunnelError).reason === 'config') throw error;
    return { startedAt, ms: now() - startedAt, error: String(error) };
  }
}

async function cost(work: () => Promise<unknown>): Promise<{ ms: number; cpuMs: number }> {
  const [startedAt, cpuBefore] = [now(), cpuMs()];
  await work();
  return { ms: now() - startedAt, cpuMs: cpuMs() - cpuBefore };
}

const ready = (count: number): Promise<void> => current().pool.ready({ count, timeoutMs: 120_000 });

const api = {
  start,
  ready,
  pause,
  timedDial,
  update: (hosts: Host[]): void => current().pool.update(replicas(hosts)),
  close: (): Promise<void> => current().pool.close({ drainMs: 0 }),
  request: (): Promise<void> => dialAndRequest(current().dial),
  blame: (): string[] => [...blame],
  timedOutAttempts: (): number => timedOutAttempts,
  usage: async () => ({ bytes: await heldBytes(), descriptors: descriptors() }),
  idle: (ms: number) => cost(() => sleep(ms)),

  /** The time counts from before `createPool`. */
  async startAndDial(setup: Setup): Promise<Dialled> {
    const startedAt = now();
    start(setup);
    return { ...(await timedDial()), ms: now() - startedAt };
  },

  async startAll(setup: Setup) {
    const delay = monitorEventLoopDelay({ resolution: 5 });
    delay.enable();
    // The monitor ignores the time before its first tick.
    await sleep(20);
    const spent = await cost(() => {
      start(setup);
      return ready(setup.hosts.length);
    });
    await sleep(20);
    delay.disable();
    return { ...spent, longestDelayMs: delay.max / 1e6, p99DelayMs: delay.percentile(99) / 1e6 };
  },

  async dialSteadily(perSecond: number, ms: number): Promise<Dialled[]> {
    const dials: Promise<Dialled>[] = [];
    const startedAt = now();
    for (let dueMs = 0; dueMs < ms; dueMs += 1000 / perSecond) {
      await sleep(Math.max(0, startedAt + dueMs - now()));
      dials.push(timedDial());
    }
    return Promise.all(dials);
  },

  requestMany(count: number, lanes: number) {
    let left = count;
    const lane = async (): Promise<void> => {
      while (left-- > 0) await dialAndRequest(current().dial);
    };
    return cost(() => Promise.all(Array.from({ length: lanes }, lane)));
  },

  /** Starts all the dials at once, and keeps their sockets. */
  holdMany(count: number) {
    const hold = async (): Promise<void> => {
      const socket = await current().dial();
      held.push(socket);
      await exchange(socket, ECHO);
    };
    return cost(() => Promise.all(Array.from({ length: count }, hold)));
  },

  async startDownload(bytes: number, ms: number): Promise<void> {
    const socket = await current().dial();
    download = new Promise((resolve, reject) => {
      socket.on('error', reject).on('end', () => {
        if (socket.bytesRead === bytes) resolve();
        else reject(new Error(`the download ended after ${socket.bytesRead} of ${bytes} bytes`));
      });
    });
    download.catch(ignore);
    socket.write(request('paced', bytes, ms));
    await new Promise((resolve) => socket.once('data', resolve));
  },
  finishDownload: (): Promise<void> => download ?? Promise.reject(new Error('no download has begun')),
};

export type Worker = typeof api;
serve(api);
