// What is measured, on which link, for whom and for how long.
import type { LinkShape } from '../rig/link.js';
import type { WORKLOADS } from './workloads.js';

export const CLIENTS = {
  tunnelpool: 'tunnelpool',
  'no-binding': 'tunnelpool, no binding',
  ssh2: 'ssh2',
  'tunnel-ssh': 'tunnel-ssh',
  ssh: 'ssh -L',
  direct: 'no tunnel',
};
export type ClientName = keyof typeof CLIENTS;
export const CLIENT_NAMES = Object.keys(CLIENTS) as ClientName[];
export const PEERS: ClientName[] = ['ssh2', 'tunnel-ssh', 'ssh'];

const LONG: LinkShape = { roundTripMs: 50, megabits: 10_000, queueMs: 5 };
const SLOW: LinkShape = { roundTripMs: 50, megabits: 100, queueMs: 50 };

export interface Row {
  /** Which of the workload's figures this row shows. */
  figure: string;
  title: string;
  unit: string;
  better: 'higher' | 'lower';
}

export interface Measure {
  workload: keyof typeof WORKLOADS;
  /** Loopback, if absent. */
  link?: LinkShape;
  seconds: number;
  /** For all but tunnelpool, where a fixed window holds them to one speed from their first round trip. */
  peerSeconds?: number;
  warmUpSeconds?: number;
  skips?: ClientName[];
  onEveryServer?: boolean;
  /** Measured once, in a new process, since it varies little and earlier work would blur it. */
  memory?: boolean;
  rows: Row[];
}

const higher = (figure: string, title: string, unit: string): Row => ({
  figure,
  title,
  unit,
  better: 'higher',
});
const lower = (figure: string, title: string, unit: string): Row => ({
  figure,
  title,
  unit,
  better: 'lower',
});
const brief = { seconds: 1, warmUpSeconds: 0.2 };
const memory = { memory: true, seconds: 2, skips: ['no-binding', 'direct'] } satisfies Partial<Measure>;

const measures = {
  cold: {
    workload: 'firstByte',
    seconds: 0.3,
    skips: ['no-binding'],
    rows: [lower('ms', 'first byte from cold, loopback', 'ms')],
  },
  'cold-50': {
    workload: 'firstByte',
    link: LONG,
    seconds: 1,
    skips: ['no-binding'],
    rows: [lower('ms', 'first byte from cold, 50 ms', 'ms')],
  },
  serial: { workload: 'serial', ...brief, rows: [higher('rate', 'dial and request, one at a time', '1/s')] },
  parallel: { workload: 'parallel', ...brief, rows: [higher('rate', 'dial and request, 64 at once', '1/s')] },
  eof: { workload: 'eof', ...brief, rows: [higher('rate', 'dial, request and read to EOF', '1/s')] },
  download: {
    workload: 'download',
    ...brief,
    rows: [higher('speed', 'download, loopback', 'MiB/s'), lower('cpu', 'CPU to download', 's/GiB')],
  },
  upload: {
    workload: 'upload',
    ...brief,
    rows: [higher('speed', 'upload, loopback', 'MiB/s'), lower('cpu', 'CPU to upload', 's/GiB')],
  },
  'download-50': {
    workload: 'download',
    link: LONG,
    seconds: 10,
    peerSeconds: 3,
    skips: ['no-binding'],
    onEveryServer: true,
    rows: [
      higher('speed', 'download, 50 ms', 'MiB/s'),
      higher('worstSecond', 'worst second, 50 ms', 'MiB/s'),
    ],
  },
  'upload-50': {
    workload: 'upload',
    link: LONG,
    seconds: 1.5,
    warmUpSeconds: 0.2,
    rows: [higher('speed', 'upload, 50 ms', 'MiB/s')],
  },
  latency: {
    workload: 'latency',
    ...brief,
    skips: ['no-binding'],
    rows: [
      lower('p50', 'request beside a download, loopback, p50', 'ms'),
      lower('p99', 'request beside a download, loopback, p99', 'ms'),
    ],
  },
  'latency-100mbit': {
    workload: 'latency',
    link: SLOW,
    seconds: 3,
    warmUpSeconds: 0.3,
    skips: ['no-binding'],
    rows: [
      lower('p50', 'request beside a download, 100 Mbit/s, p50', 'ms'),
      lower('p99', 'request beside a download, 100 Mbit/s, p99', 'ms'),
      higher('speed', 'download, 100 Mbit/s', 'MiB/s'),
    ],
  },
  'socket-memory': { workload: 'socketMemory', ...memory, rows: [lower('kib', 'memory per socket', 'KiB')] },
  'tunnel-memory': { workload: 'tunnelMemory', ...memory, rows: [lower('kib', 'memory per tunnel', 'KiB')] },
  'idle-readers': {
    workload: 'idleReaders',
    link: LONG,
    ...memory,
    rows: [lower('mib', 'held by ten readers that never read', 'MiB')],
  },
  'slow-uploads': {
    workload: 'slowUploads',
    link: SLOW,
    ...memory,
    rows: [lower('mib', 'queued by thirty uploads, 100 Mbit/s', 'MiB')],
  },
} satisfies Record<string, Measure>;

export type MeasureName = keyof typeof measures;
export const MEASURES: Record<MeasureName, Measure> = measures;
export const MEASURE_NAMES = Object.keys(MEASURES) as MeasureName[];
