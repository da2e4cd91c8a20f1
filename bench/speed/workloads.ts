// What a client does for one sample. Each workload gives its figures by name.
import type { Duplex } from 'node:stream';
import type { Client } from '../clients/client.js';
import { median, quantile } from '../report/statistics.js';
import { dialAndRequest, ECHO, exchange, MESSAGE_BYTES, request } from '../rig/requests.js';
import { ignore } from '../rig/sockets.js';
import { now, sleep } from '../rig/time.js';
import { cpuMs, heldBytes, MIB } from '../rig/usage.js';

export type Figures = Record<string, number>;
export interface Sample {
  /** Opens a new tunnel. It and its sockets are closed after the sample. */
  open: () => Promise<Client>;
  warmUpMs: number;
  ms: number;
}
type Workload = (sample: Sample) => Promise<Figures>;

const WRITE_BYTES = 64 * 1024;
const times = <T>(count: number, make: () => Promise<T>): Promise<T[]> =>
  Promise.all(Array.from({ length: count }, make));

/** Rejects if a socket that should stay open does not, so that a cut stream never passes as a slow one. */
function failureOf(...sockets: Duplex[]): Promise<never> {
  const failure = new Promise<never>((_, reject) => {
    for (const socket of sockets)
      socket.on('error', reject).on('end', () => reject(new Error('the stream ended early')));
  });
  failure.catch(ignore);
  return failure;
}

function keepWriting(socket: Duplex, next: () => Buffer): void {
  // A socket that never pushes back must still let the event loop turn.
  const fill = (): void => {
    for (let writes = 0; writes < 64; writes++) if (!socket.writable || !socket.write(next())) return;
    setImmediate(fill);
  };
  socket.on('drain', fill);
  fill();
}

function rate(lanes: number, once: (client: Client) => Promise<void>): Workload {
  return async ({ open, warmUpMs, ms }) => {
    const client = await open();
    const run = async (forMs: number): Promise<number> => {
      const startedAt = now();
      let count = 0;
      await times(lanes, async () => {
        do {
          await once(client);
          count++;
        } while (now() < startedAt + forMs);
      });
      return (count * 1000) / (now() - startedAt);
    };
    await run(warmUpMs);
    return { rate: await run(ms) };
  };
}

const ECHO_AND_CLOSE = request('echoAndClose');

const firstByte: Workload = async ({ open, ms }) => {
  const tookMs: number[] = [];
  const endsAt = now() + ms;
  do {
    const startedAt = now();
    await dialAndRequest((await open()).dial);
    tookMs.push(now() - startedAt);
  } while (now() < endsAt && tookMs.length < 10);
  return { ms: median(tookMs) };
};

const download: Workload = async ({ open, warmUpMs, ms }) => {
  const client = await open();
  const socket = await client.dial();
  const failure = failureOf(socket);
  let onBytes: (count: number) => void = ignore;
  socket.on('data', (chunk: Buffer) => onBytes(chunk.length));
  socket.write(request('download'));
  await Promise.race([failure, new Promise((resolve) => (onBytes = resolve))]);
  if (warmUpMs) await sleep(warmUpMs);

  const [startedAt, cpuBefore] = [now(), cpuMs(client.pids)];
  const seconds = new Array<number>(Math.floor(ms / 1000)).fill(0);
  let mib = 0;
  onBytes = (count) => {
    const second = Math.floor((now() - startedAt) / 1000);
    if (second < seconds.length) seconds[second] = (seconds[second] ?? 0) + count / MIB;
    mib += count / MIB;
  };
  await Promise.race([failure, sleep(ms)]);
  const speed = (mib * 1000) / (now() - startedAt);
  return {
    speed,
    worstSecond: seconds.length ? Math.min(...seconds) : speed,
    cpu: (cpuMs(client.pids) - cpuBefore) / 1000 / (mib / 1024),
    ...Object.fromEntries(seconds.map((each, at) => [`second${at + 1}`, each])),
  };
};

const upload: Workload = async ({ open, warmUpMs, ms }) => {
  const client = await open();
  const socket = await client.dial();
  const chunk = Buffer.alloc(WRITE_BYTES, 'tunnelpool');
  let written = 0;
  const cpuBefore = cpuMs(client.pids);
  const reply = exchange(socket, request('upload', warmUpMs, ms));
  // On a socket that takes every write at once, 'drain' would otherwise follow 'drain' with no I/O between.
  let answered = false;
  const fill = (): void => {
    while (!answered) {
      written += chunk.length;
      const yields = written % (4 * MIB) === 0;
      if (!socket.write(chunk)) return void socket.once('drain', yields ? () => setImmediate(fill) : fill);
      if (yields) return void setImmediate(fill);
    }
  };
  fill();
  const speed = (await reply.finally(() => (answered = true))).readDoubleBE() / MIB;
  return { speed, cpu: (cpuMs(client.pids) - cpuBefore) / 1000 / (written / 1024 / MIB) };
};

/** Requests leave on a schedule, not after the last reply, so that a stall is counted for as long as it lasts. */
const latency: Workload = async ({ open, warmUpMs, ms }) => {
  const client = await open();
  const [bulk, small] = await Promise.all([client.dial(), client.dial()]);
  const failure = failureOf(bulk, small);
  let bulkBytes = 0;
  bulk.on('data', (chunk: Buffer) => (bulkBytes += chunk.length)).write(request('download'));
  await sleep(warmUpMs);

  const sentAt: number[] = [];
  const tookMs: number[] = [];
  let replyBytes = 0;
  small.on('data', (chunk: Buffer) => {
    replyBytes += chunk.length;
    while (replyBytes >= (tookMs.length + 1) * MESSAGE_BYTES)
      tookMs.push(now() - (sentAt[tookMs.length] ?? NaN));
  });
  const [startedAt, before] = [now(), bulkBytes];
  do {
    sentAt.push(now());
    small.write(ECHO);
    await sleep(5);
  } while (now() < startedAt + ms);
  const speed = ((bulkBytes - before) * 1000) / MIB / (now() - startedAt);
  while (tookMs.length < sentAt.length) await Promise.race([failure, sleep(10)]);
  return { p50: median(tookMs), p99: quantile(tookMs, 0.99), speed };
};

const socketMemory: Workload = async ({ open }) => {
  const { dial, pids } = await open();
  const hold = async (batches: number): Promise<number> => {
    for (let batch = 0; batch < batches; batch++) await times(50, async () => exchange(await dial(), ECHO));
    return heldBytes(pids);
  };
  const before = await hold(2);
  return { kib: ((await hold(10)) - before) / 500 / 1024 };
};

const tunnelMemory: Workload = async ({ open }) => {
  const pids: number[] = [];
  const hold = async (count: number): Promise<number> => {
    for (let made = 0; made < count; made++) pids.push(...(await open()).pids);
    return heldBytes(pids);
  };
  const before = await hold(4);
  return { kib: ((await hold(16)) - before) / 16 / 1024 };
};

function backlog(count: number, begin: (socket: Duplex) => void): Workload {
  return async ({ open, ms }) => {
    const { dial, pids } = await open();
    const before = await heldBytes(pids);
    const sockets = await times(count, dial);
    const failure = failureOf(...sockets);
    sockets.forEach(begin);
    let most = 0;
    for (let look = 0; look < 2; look++) {
      await Promise.race([failure, sleep(ms / 2)]);
      most = Math.max(most, await heldBytes(pids));
    }
    return { mib: (most - before) / MIB };
  };
}

export const WORKLOADS = {
  firstByte,
  serial: rate(1, ({ dial }) => dialAndRequest(dial)),
  parallel: rate(64, ({ dial }) => dialAndRequest(dial)),
  eof: rate(1, async ({ dial }) => {
    const socket = await dial();
    await exchange(socket, ECHO_AND_CLOSE, 'eof');
    socket.destroy();
  }),
  download,
  upload,
  latency,
  socketMemory,
  tunnelMemory,
  idleReaders: backlog(10, (socket) => socket.write(request('download'))),
  slowUploads: backlog(30, (socket) => {
    socket.write(request('upload', 0, 600_000));
    // Fresh buffers, since a queue of references to one buffer would weigh nothing.
    keepWriting(socket, () => Buffer.alloc(WRITE_BYTES, 1));
  }),
} satisfies Record<string, Workload>;
