// What is measured, on which link, for whom and for how long.
import type { Route } from '../clients/client.js';
import type { Link } from '../rig/network.js';
import type { WORKLOADS } from './workloads/index.js';

export const CLIENTS = {
  tunnelpool: 'tunnelpool',
  'no-binding': 'tunnelpool, no binding',
  resume: 'tunnelpool, resume',
  ssh2: 'ssh2',
  'tunnel-ssh': 'tunnel-ssh',
  ssh: 'ssh -L',
  go: 'Go',
  direct: 'no tunnel',
};
export type ClientName = keyof typeof CLIENTS;
export const CLIENT_NAMES = Object.keys(CLIENTS) as ClientName[];
export const OURS: ClientName[] = ['tunnelpool', 'no-binding', 'resume'];
export const PEERS: ClientName[] = ['ssh2', 'tunnel-ssh', 'ssh', 'go'];

const FAST: Link = { roundTripMs: 50, megabits: 2000 };
const RAISED: Link = { ...FAST, sendBufferMib: 32 };
const SLOW: Link = { roundTripMs: 50, megabits: 50 };
const MEDIUM: Link = { roundTripMs: 50, megabits: 100 };
const LOSSY: Link = { ...MEDIUM, loss: 0.005 };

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
  link?: Link;
  /** What differs from each client's default. */
  options?: Pick<Route, 'pool' | 'sshRunsCommand'>;
  seconds: number;
  warmUpSeconds?: number;
  /** For tunnelpool, where it takes longer to open its tunnels than a peer takes to reach its speed. */
  poolWarmUpSeconds?: number;
  clients: ClientName[];
  onEveryServer?: boolean;
  /** Measured once, in a new process, since it varies little and earlier work would blur it. */
  memory?: boolean;
  /** The figures are those of the host's keeper, for `seconds` after the workload has ended. */
  ofKeeper?: boolean;
  /** The first decides which of a peer's settings is its best. */
  rows: [Row, ...Row[]];
}

const row =
  (better: Row['better']) =>
  (figure: string, title: string, unit: string): Row => ({ figure, title, unit, better });
const [higher, lower] = [row('higher'), row('lower')];
const speed = (title: string): Row => higher('speed', title, 'MiB/s');

/** `resume` takes part only where a measure adds it. */
const without = (...names: ClientName[]): ClientName[] =>
  CLIENT_NAMES.filter((name) => name !== 'resume' && !names.includes(name));
const brief = { seconds: 1, warmUpSeconds: 0.3, clients: without() };
/** V8 compiles some code anew for each new connection, and on two cores that takes from the first second's rate. */
const warmed = (warmUpSeconds: number): typeof brief => ({ ...brief, warmUpSeconds });
// On a long link tunnel-ssh is ssh2 with one more hop, and the binding makes no difference.
const far = { link: FAST, seconds: 3, warmUpSeconds: 1.5, clients: without('no-binding', 'tunnel-ssh') };
const farWithResume = { ...far, clients: [...far.clients, 'resume' as const] };
const memory = { memory: true, seconds: 2, clients: without('no-binding', 'direct') };

const measures = {
  'fetch-50': {
    ...farWithResume,
    workload: 'largeFiles',
    poolWarmUpSeconds: 12,
    seconds: 6,
    rows: [speed('2 Gbit/s: 8 workers fetch 32 MiB files')],
  },
  'fetch-50-early': {
    ...far,
    workload: 'largeFiles',
    warmUpSeconds: 6,
    seconds: 5,
    clients: ['tunnelpool', 'ssh'],
    rows: [speed('the same, in seconds 6 to 11')],
  },
  'downloads-50': {
    ...far,
    workload: 'downloads',
    options: { pool: { tunnels: { min: 4 } } },
    rows: [speed('2 Gbit/s: 8 downloads, `min: 4`')],
  },
  'downloads-50-min8': {
    ...far,
    workload: 'downloads',
    options: { pool: { tunnels: { min: 8 } } },
    clients: ['tunnelpool', 'direct'],
    rows: [speed('2 Gbit/s: 8 downloads, `min: 8`')],
  },
  'uploads-50': {
    ...far,
    workload: 'uploads',
    options: { pool: { tunnels: { min: 4 } } },
    rows: [speed('2 Gbit/s: 8 uploads, `min: 4`')],
  },
  'download-50': { ...farWithResume, workload: 'download', rows: [speed('2 Gbit/s: one download')] },
  'download-raised': {
    ...far,
    workload: 'download',
    link: RAISED,
    onEveryServer: true,
    rows: [speed('2 Gbit/s, raised buffers: one download')],
  },
  'upload-50': {
    ...far,
    workload: 'upload',
    seconds: 2,
    clients: ['tunnelpool', 'resume'],
    rows: [speed('2 Gbit/s: one upload')],
  },
  'upload-no-delay': {
    ...farWithResume,
    workload: 'upload',
    seconds: 2,
    options: { pool: { hostNoDelay: true } },
    rows: [speed('2 Gbit/s: one upload, `hostNoDelay`')],
  },
  'upload-command': {
    ...far,
    workload: 'upload',
    seconds: 2,
    options: { pool: { hostNoDelay: true }, sshRunsCommand: true },
    clients: ['tunnelpool', 'ssh'],
    rows: [speed('the same, where ssh runs a command too')],
  },
  'requests-no-delay': {
    ...farWithResume,
    workload: 'callers',
    seconds: 2,
    warmUpSeconds: 0.5,
    options: { pool: { hostNoDelay: true } },
    rows: [lower('p50', '2 Gbit/s: requests of four callers, `hostNoDelay`', 'ms')],
  },
  'cold-50': {
    workload: 'firstByte',
    link: FAST,
    seconds: 1,
    clients: farWithResume.clients,
    rows: [lower('ms', '2 Gbit/s: first byte from cold', 'ms')],
  },
  'fetch-lossy': {
    ...far,
    workload: 'smallFiles',
    link: LOSSY,
    warmUpSeconds: 3,
    poolWarmUpSeconds: 25,
    seconds: 15,
    rows: [speed('0.5% loss: 8 workers fetch 1 MiB files')],
  },
  'beside-download': {
    ...far,
    workload: 'besideDownload',
    link: SLOW,
    warmUpSeconds: 3,
    seconds: 4,
    rows: [lower('p50', '50 Mbit/s: dial and request beside a download', 'ms'), speed('that download')],
  },
  'beside-upload': {
    ...far,
    workload: 'besideUpload',
    link: SLOW,
    warmUpSeconds: 3,
    seconds: 4,
    rows: [lower('p50', '50 Mbit/s: dial and request beside an upload', 'ms'), speed('that upload')],
  },
  'callers-beside': {
    ...far,
    workload: 'callersBesideDownload',
    link: SLOW,
    warmUpSeconds: 3,
    clients: ['tunnelpool', 'ssh'],
    rows: [lower('p50', '50 Mbit/s: requests of four callers on open sockets, beside a download', 'ms')],
  },
  'latency-100mbit': {
    ...far,
    workload: 'latency',
    link: MEDIUM,
    seconds: 2,
    rows: [lower('p50', '100 Mbit/s: request on an open socket, beside a download', 'ms')],
  },
  cold: {
    workload: 'firstByte',
    seconds: 0.3,
    clients: [...without('no-binding'), 'resume'],
    rows: [lower('ms', 'loopback: first byte from cold', 'ms')],
  },
  serial: {
    workload: 'serial',
    ...warmed(0.6),
    rows: [higher('rate', 'loopback: dial and request, one at a time', '1/s')],
  },
  parallel: {
    workload: 'parallel',
    ...warmed(0.6),
    rows: [higher('rate', 'loopback: dial and request, 64 at once', '1/s')],
  },
  eof: {
    workload: 'eof',
    ...brief,
    seconds: 0.5,
    clients: without('no-binding'),
    rows: [higher('rate', 'loopback: dial, request and read to EOF', '1/s')],
  },
  download: {
    workload: 'download',
    ...warmed(1.5),
    clients: CLIENT_NAMES,
    rows: [speed('loopback: download'), lower('cpu', 'its CPU', 's/GiB')],
  },
  upload: {
    workload: 'upload',
    ...warmed(1.5),
    rows: [speed('loopback: upload'), lower('cpu', 'its CPU', 's/GiB')],
  },
  latency: {
    workload: 'latency',
    ...brief,
    seconds: 0.7,
    clients: without('no-binding'),
    rows: [
      lower('p50', 'loopback: request on an open socket, beside a download', 'ms'),
      lower('p99', 'its p99', 'ms'),
    ],
  },
  'socket-memory': { workload: 'socketMemory', ...memory, rows: [lower('kib', 'memory per socket', 'KiB')] },
  'tunnel-memory': {
    workload: 'tunnelMemory',
    ...memory,
    rows: [lower('kib', 'memory per client of one host', 'KiB')],
  },
  'idle-readers': {
    workload: 'idleReaders',
    ...memory,
    seconds: 12,
    clients: ['tunnelpool', 'ssh2'],
    rows: [lower('mib', 'held by 600 readers that never read', 'MiB')],
  },
  'idle-keeper': {
    workload: 'oneFile',
    ...memory,
    ofKeeper: true,
    options: { pool: { tunnels: { max: 1 } } },
    // Long enough for a heartbeat and a keepalive.
    seconds: 15,
    clients: ['resume'],
    rows: [
      lower('mib', 'on the host: an idle keeper, after a download', 'MiB'),
      lower('commandMib', 'private memory of the command that leads to it', 'MiB'),
      lower('cpu', 'CPU of both', '% of a core'),
    ],
  },
  'slow-uploads': {
    workload: 'slowUploads',
    link: SLOW,
    ...memory,
    rows: [lower('mib', 'queued by thirty uploads, 50 Mbit/s', 'MiB')],
  },
} satisfies Record<string, Measure>;

export type MeasureName = keyof typeof measures;
export const MEASURES: Record<MeasureName, Measure> = measures;
export const MEASURE_NAMES = Object.keys(MEASURES) as MeasureName[];
