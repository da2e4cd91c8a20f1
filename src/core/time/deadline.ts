import pTimeout from 'p-timeout';
import { onAbort } from '../abort.js';
import { afterRunTime, afterWallTime, type Cancel } from './clock.js';

const runTimeTimers = {
  setTimeout: (fire: () => void, ms: number): Cancel => afterRunTime(ms, fire),
  clearTimeout: (cancel?: Cancel): void => cancel?.(),
} as unknown as { setTimeout: typeof setTimeout; clearTimeout: typeof clearTimeout };

/**
 * Races a step against a deadline in run time, and against a signal. This cancels nothing: the caller
 * destroys what lost.
 */
export function within<T>(ms: number, signal: AbortSignal, step: Promise<T>, late: () => Error): Promise<T> {
  return pTimeout(step, {
    milliseconds: ms,
    signal,
    customTimers: runTimeTimers,
    fallback: () => {
      throw late();
    },
  });
}

export interface CallerLimits {
  signal?: AbortSignal;
  timeoutMs?: number;
}

export interface Wait<T> extends CallerLimits {
  /** The deadline where the caller gave none. Unlike the caller's own, it does not count pauses. */
  defaultMs?: number;
  /** Begins the work, and returns what ends it. That runs once, however the wait ends. */
  start(resolve: (value: T) => void, reject: (error: Error) => void): Cancel;
  /** The error at the deadline. Without it there is no deadline. */
  late?: (ms: number) => Error;
}

/** A caller's wait, which ends in the same instant as the work behind it: no result can slip between the two. */
export function boundedWait<T>(wait: Wait<T>): Promise<T> {
  return new Promise<T>((resolve, reject) => {
    const { signal, timeoutMs, defaultMs, late } = wait;
    signal?.throwIfAborted();

    let cleanUps: Cancel[] | undefined = [];
    const hold = (cleanUp: Cancel): void => {
      if (cleanUps) cleanUps.push(cleanUp);
      else cleanUp();
    };
    const finish = (): void => {
      const due = cleanUps ?? [];
      cleanUps = undefined;
      for (const cleanUp of due) cleanUp();
    };
    const succeed = (value: T): void => {
      resolve(value);
      finish();
    };
    const fail = (error: unknown): void => {
      reject(error);
      finish();
    };

    hold(onAbort(signal, () => fail(signal?.reason)));
    try {
      hold(wait.start(succeed, fail));
    } catch (error) {
      fail(error);
    }
    // The timer comes last, so that a request is on its way while we set it.
    const ms = timeoutMs ?? defaultMs;
    const after = timeoutMs === undefined ? afterRunTime : afterWallTime;
    if (late && ms !== undefined) hold(after(ms, () => fail(late(ms))));
  });
}

/** Rejects with the signal's reason if that aborts first. */
export function sleep(ms: number, signal: AbortSignal): Promise<void> {
  return boundedWait({ signal, start: (resolve) => afterWallTime(ms, resolve) });
}

/** Waits for a promise, and goes on without it after `ms`. */
export async function waitAtMost(ms: number, promise: Promise<unknown>): Promise<void> {
  await pTimeout(promise, { milliseconds: Math.max(1, ms), message: false });
}

/** As `Promise.all`, but it rejects only once all have settled. */
export async function settleAll(promises: Iterable<Promise<unknown>>): Promise<void> {
  for (const result of await Promise.allSettled(promises))
    if (result.status === 'rejected') throw result.reason;
}

/** Stops waiting for a promise when the signal aborts. */
export function orAbort<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return pTimeout(promise, { milliseconds: Infinity, signal });
}
