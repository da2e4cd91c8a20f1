import { checkInteger, optional } from '../core/check.js';
import { Pacer } from '../core/time/pacer.js';
import type { AnsweredNames } from './channels/name-lookups.js';
import { WindowBudget } from './flow/window-budget.js';
import { MIN_WINDOW_BYTES } from './flow/window-policy.js';

export const WINDOW_LIMITS = ['windowBytes', 'totalWindowBytes'] as const;
const MIB = 1024 * 1024;

/** What all tunnels of one pool share. */
export interface PoolResources {
  pacer: Pacer;
  windows: WindowBudget;
  answeredNames: AnsweredNames;
  traffic: { bytesRead: number; bytesWritten: number };
}

export function createResources(
  limits: Partial<Record<(typeof WINDOW_LIMITS)[number], unknown>>,
): PoolResources {
  const maxBytes = optional('limits.windowBytes', limits.windowBytes, (name, value) =>
    checkInteger(name, value, MIN_WINDOW_BYTES),
  );
  const totalBytes = optional('limits.totalWindowBytes', limits.totalWindowBytes, (name, value) =>
    checkInteger(name, value, 0, Number.MAX_SAFE_INTEGER),
  );
  return {
    pacer: new Pacer(),
    windows: new WindowBudget(maxBytes ?? 16 * MIB, totalBytes ?? 256 * MIB),
    answeredNames: new Map(),
    traffic: { bytesRead: 0, bytesWritten: 0 },
  };
}

/** A jump host carries the same bytes once more, which must not count twice. */
export function resourcesForJumps(resources: PoolResources): PoolResources {
  return { ...resources, traffic: { bytesRead: 0, bytesWritten: 0 } };
}
