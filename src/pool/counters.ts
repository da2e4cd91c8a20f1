import { wrongValue } from '../core/check.js';
import type { PoolSettings } from './options.js';

/** Figures that no event carries. All but `waitingDials` only rise. */
export interface Counters {
  races: number;
  waitingDials: number;
  bytesRead: number;
  bytesWritten: number;
}

const settingsOf = new WeakMap<object, PoolSettings>();

export function keepCounters(pool: object, settings: PoolSettings): void {
  settingsOf.set(pool, settings);
}

export function countersOf(pool: object): Counters {
  const settings = settingsOf.get(pool);
  if (!settings) throw wrongValue('pool', 'what createPool or createOnDemandPool returns', pool);
  return { ...settings.totals, ...settings.resources.traffic };
}
