// Small requests: how many a second, and how long each takes.
import type { Client } from '../../clients/client.js';
import { median, quantile } from '../../report/statistics.js';
import { dialAndRequest, ECHO, exchange, MESSAGE_BYTES, request } from '../../rig/requests.js';
import { now, sleep } from '../../rig/time.js';
import { MIB } from '../../rig/usage.js';
import { failureOf, times } from './sample.js';
import type { Figures, Sample, Workload } from './sample.js';
import type { Transfer } from './transfers.js';

/** A client is warm once a stretch is no more than this much faster than the best before it. */
const STEADY = 1.05;
const MAX_WARM_UPS = 10;
const REQUEST_GAP_MS = 100;

export function rate(lanes: number, once: (client: Client) => Promise<void>): Workload {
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
    for (let best = 0, stretch = 0; stretch < MAX_WARM_UPS; stretch++) {
      const latest = await run(warmUpMs);
      if (latest <= best * STEADY) break;
      best = latest;
    }
    return { rate: await run(ms) };
  };
}

export const firstByte: Workload = async ({ open, ms }) => {
  const tookMs: number[] = [];
  const endsAt = now() + ms;
  do {
    const startedAt = now();
    await dialAndRequest((await open()).dial);
    tookMs.push(now() - startedAt);
  } while (now() < endsAt && tookMs.length < 10);
  return { ms: median(tookMs) };
};

/** Four callers, each on a socket of its own, who rest for a few milliseconds between requests. */
async function fourCallers({ dial }: Client, { warmUpMs, ms }: Sample): Promise<Figures> {
  const countsFrom = now() + warmUpMs;
  const tookMs: number[] = [];
  await times(4, async () => {
    const socket = (await dial()).setMaxListeners(0);
    for (let startedAt = 0; startedAt < countsFrom + ms;) {
      await sleep(Math.random() * 20);
      startedAt = now();
      await exchange(socket, ECHO);
      if (startedAt >= countsFrom) tookMs.push(now() - startedAt);
    }
  });
  return { p50: median(tookMs) };
}

export const callers: Workload = async (sample) => fourCallers(await sample.open(), sample);

export function callersBeside(transfer: Transfer): Workload {
  return async (sample) => {
    const client = await sample.open();
    const [figures] = await Promise.all([fourCallers(client, sample), transfer(client, sample)]);
    return figures;
  };
}

/** One request after another, each on a new socket, for as long as a transfer runs. */
export function dialsBeside(transfer: Transfer): Workload {
  return async (sample) => {
    const client = await sample.open();
    const endsAt = now() + sample.warmUpMs + sample.ms;
    const dials = async (): Promise<number[]> => {
      const tookMs: number[] = [];
      await sleep(sample.warmUpMs);
      do {
        const startedAt = now();
        await dialAndRequest(client.dial);
        tookMs.push(now() - startedAt);
        await sleep(REQUEST_GAP_MS);
      } while (now() < endsAt);
      return tookMs;
    };
    // The transfer outlasts the requests, so that the last one meets it too.
    const [{ speed = NaN }, tookMs] = await Promise.all([
      transfer(client, { ...sample, ms: sample.ms * 1.2 }),
      dials(),
    ]);
    return { p50: median(tookMs), speed };
  };
}

/** Requests leave on a schedule, not after the last reply, so that a stall is counted for as long as it lasts. */
export const latency: Workload = async ({ open, warmUpMs, ms }) => {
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
