// Bulk traffic. Its bytes are counted where they arrive.
import type { Duplex } from 'node:stream';
import type { Client } from '../../clients/client.js';
import { exchange, request } from '../../rig/requests.js';
import { ignore } from '../../rig/sockets.js';
import { now, sleep } from '../../rig/time.js';
import { cpuMs, MIB } from '../../rig/usage.js';
import { failureOf, times, WRITE_BYTES } from './sample.js';
import type { Figures, Sample, Workload } from './sample.js';

/** Bulk traffic on a client that is open. It lasts for the sample's warm-up and its time. */
export type Transfer = (client: Client, sample: Sample) => Promise<Figures>;

export const alone =
  (transfer: Transfer): Workload =>
  async (sample) =>
    transfer(await sample.open(), sample);

/** `start` begins the traffic, and gives a promise that rejects if it fails. */
async function receive(
  { pids }: Client,
  { warmUpMs, ms }: Sample,
  start: (count: (chunk: Buffer) => void) => Promise<unknown>,
): Promise<Figures> {
  let bytes = 0;
  const failure = start((chunk) => (bytes += chunk.length));
  failure.catch(ignore);
  await Promise.race([failure, sleep(warmUpMs)]);
  const [startedAt, cpuBefore, bytesBefore] = [now(), cpuMs(pids), bytes];
  await Promise.race([failure, sleep(ms)]);
  const mib = (bytes - bytesBefore) / MIB;
  return { speed: (mib * 1000) / (now() - startedAt), cpu: (cpuMs(pids) - cpuBefore) / 1000 / (mib / 1024) };
}

export function downloads(count: number): Transfer {
  return async (client, sample) => {
    const sockets = await times(count, client.dial);
    return receive(client, sample, (counted) => {
      for (const socket of sockets) socket.on('data', counted).write(request('download'));
      return failureOf(...sockets);
    });
  };
}

async function fetchFile({ dial }: Client, bytes: number, counted: (chunk: Buffer) => void): Promise<void> {
  const socket = await dial();
  let left = bytes;
  const whole = new Promise<void>((resolve) =>
    socket.on('data', (chunk: Buffer) => (left -= chunk.length) === 0 && resolve()),
  );
  socket.on('data', counted).write(request('file', bytes));
  await Promise.race([whole, failureOf(socket)]);
  socket.destroy();
}

/** Leaves a tunnel that has worked, and is idle. It has no figures of its own. */
export const oneFile =
  (bytes: number): Workload =>
  async ({ open }) => {
    await fetchFile(await open(), bytes, ignore);
    return {};
  };

/** Each worker fetches one file after another, on a new socket for each. */
export function files(workers: number, fileBytes: number): Transfer {
  return async (client, sample) => {
    let running = true;
    const work = async (counted: (chunk: Buffer) => void): Promise<void> => {
      while (running) await fetchFile(client, fileBytes, counted);
    };
    try {
      return await receive(client, sample, (counted) => times(workers, () => work(counted)));
    } finally {
      running = false;
    }
  };
}

/** Writes until the target has reported its speed. */
async function upload(socket: Duplex, { warmUpMs, ms }: Sample): Promise<{ speed: number; written: number }> {
  const chunk = Buffer.alloc(WRITE_BYTES, 'tunnelpool');
  let written = 0;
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
  return { speed, written };
}

export function uploads(count: number): Transfer {
  return async ({ dial, pids }, sample) => {
    const sockets = await times(count, dial);
    const cpuBefore = cpuMs(pids);
    const all = await Promise.all(sockets.map((socket) => upload(socket, sample)));
    const sum = (name: 'speed' | 'written'): number => all.reduce((total, each) => total + each[name], 0);
    return { speed: sum('speed'), cpu: (cpuMs(pids) - cpuBefore) / 1000 / (sum('written') / 1024 / MIB) };
  };
}
