import { configError } from '../core/check.js';
import type { TunnelPool } from './types.js';

/** Running totals that no event carries. */
export interface Counters {
  races: number;
  bytesRead: number;
  bytesWritten: number;
}

const readers = new WeakMap<TunnelPool, () => Counters>();

export function keepCounters(pool: TunnelPool, read: () => Counters): void {
  readers.set(pool, read);
}

export function countersOf(pool: TunnelPool): Counters {
  const read = readers.get(pool);
  if (!read) throw configError('pool must come from createPool');
  return read();
}
