// What the workloads share.
import type { Duplex } from 'node:stream';
import type { Client } from '../../clients/client.js';
import { ignore } from '../../rig/sockets.js';

export type Figures = Record<string, number>;
export interface Sample {
  /** Opens a new tunnel. It and its sockets are closed after the sample. */
  open: () => Promise<Client>;
  warmUpMs: number;
  ms: number;
}
export type Workload = (sample: Sample) => Promise<Figures>;

export const WRITE_BYTES = 64 * 1024;
export const times = <T>(count: number, make: () => Promise<T>): Promise<T[]> =>
  Promise.all(Array.from({ length: count }, make));

/** Rejects if a socket that should stay open does not, so that a cut stream never passes as a slow one. */
export function failureOf(...sockets: Duplex[]): Promise<never> {
  const failure = new Promise<never>((_, reject) => {
    for (const socket of sockets)
      socket.on('error', reject).on('end', () => reject(new Error('the stream ended early')));
  });
  failure.catch(ignore);
  return failure;
}
