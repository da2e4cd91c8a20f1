import { checkMs, checkNumber, checkObject, optional, optionError } from '../check.js';

export interface BackoffPolicy {
  initialMs: number;
  maxMs: number;
  factor: number;
  jitter: number;
  resetAfterMs: number;
  /** The longest wait while a dial has nowhere else to go. */
  awaitedMs: number;
}

/** OpenSSH 9.8 and later charge an address 5 s for each refused login, and ban it once the debt piles up. */
export const AFTER_REFUSAL_MS = 5000;

/** Any quicker would keep a firewall's rate limit tripped: `ufw limit` allows 6 connections in 30 s. */
const AWAITED_MS = 7000;

/** The wait after this many failures in a row. `random` is in [0, 1). */
export function delayAfter(
  failures: number,
  refused: boolean,
  policy: BackoffPolicy,
  random: number,
): number {
  const { initialMs, maxMs, factor, jitter } = policy;
  const scheduledMs = Math.min(maxMs, initialMs * factor ** (failures - 1));
  const jitteredMs = Math.min(maxMs, scheduledMs * (1 + jitter * (2 * random - 1)));
  return Math.round(Math.max(jitteredMs, refused ? AFTER_REFUSAL_MS * (1 + jitter * random) : 1));
}

export function checkBackoff(value: unknown): BackoffPolicy {
  const given = checkObject('backoff', value, ['initialMs', 'maxMs', 'factor', 'jitter', 'resetAfterMs']);
  const initialMs = optional('backoff.initialMs', given.initialMs, checkMs);
  const maxMs = optional('backoff.maxMs', given.maxMs, checkMs) ?? Math.max(30_000, initialMs ?? 0);
  if (initialMs !== undefined && initialMs > maxMs) {
    throw optionError('backoff.initialMs', `(${initialMs}) must not exceed backoff.maxMs (${maxMs})`);
  }
  return {
    initialMs: initialMs ?? 250,
    maxMs,
    factor: given.factor === undefined ? 2 : checkNumber('backoff.factor', given.factor, 1, 1000),
    jitter: given.jitter === undefined ? 0.2 : checkNumber('backoff.jitter', given.jitter, 0, 1),
    resetAfterMs: optional('backoff.resetAfterMs', given.resetAfterMs, checkMs) ?? 10_000,
    // Whoever sets a schedule means it.
    awaitedMs: (given.initialMs ?? given.maxMs ?? given.factor) !== undefined ? Infinity : AWAITED_MS,
  };
}
