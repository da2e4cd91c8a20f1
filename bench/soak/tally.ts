// What became of all that the soak's pool carried.
import type { Duplex } from 'node:stream';
import type { PoolEvents } from 'tunnelpool';
import { TunnelError } from 'tunnelpool';
import type { Ending, Order } from './streams.js';

/** Longer than any one fault, and short enough that a few in a row outlast it. */
export const RESUME_FOR_MS = 60_000;

/** A stream has a socket of its own. An exchange reuses a kept socket, and a request goes through an HTTP agent. */
export type Use = 'stream' | 'exchange' | 'request';

export interface UseTally {
  endings: Record<Ending, number>;
  wholeBytes: number;
}

/** A socket that the pool failed. The times are those of `Date.now()`. */
export interface Cut {
  host: string;
  openedAt: number;
  at: number;
  message: string;
}

export interface Tally {
  uses: Record<Use, UseTally>;
  /** By the error's reason. */
  failedDials: Record<string, number>;
  slowestDialMs: number;
  /** Sockets that the pool still counted at a rest, long after their callers had closed them. */
  strandedSockets: number;
  /** Of one host, at one time. */
  mostTunnels: number;
  /** With `resume` only. */
  cuts: Cut[];
  resumes: number;
  /** The first few that broke a guarantee. */
  offences: string[];
}

const unused = (): UseTally => ({
  endings: { whole: 0, abandoned: 0, 'cut with an error': 0, 'silently short': 0, wrong: 0, hung: 0 },
  wholeBytes: 0,
});

export const tally: Tally = {
  uses: { stream: unused(), exchange: unused(), request: unused() },
  failedDials: {},
  slowestDialMs: 0,
  strandedSockets: 0,
  mostTunnels: 0,
  cuts: [],
  resumes: 0,
  offences: [],
};

export function record(use: Use, ending: Ending, order: Partial<Order> = {}, via?: string): void {
  tally.uses[use].endings[ending]++;
  if (ending === 'whole') tally.uses[use].wholeBytes += order.bytes ?? 0;
  if (['silently short', 'wrong', 'hung'].includes(ending) && tally.offences.length < 20)
    tally.offences.push(`${new Date().toISOString()} ${use} ${ending}: ${JSON.stringify({ ...order, via })}`);
}

/** An agent's socket comes before its dial has ended, and a dial that fails is no cut. */
export function recordCut(socket: Duplex & { connecting?: boolean }): void {
  if (socket.connecting) {
    socket.once('connect', () => recordCut(socket));
    return;
  }
  const openedAt = Date.now();
  socket.once('error', (error) => {
    if (error instanceof TunnelError)
      tally.cuts.push({ host: error.host ?? '', openedAt, at: Date.now(), message: error.message });
  });
}

/** Counts the dials of every use, the agent's included. */
export function recordDial({ ms, error }: PoolEvents['dial']): void {
  if (!error) tally.slowestDialMs = Math.max(tally.slowestDialMs, ms);
  else if (error instanceof TunnelError)
    tally.failedDials[error.reason] = (tally.failedDials[error.reason] ?? 0) + 1;
}
