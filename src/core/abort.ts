import { ignore } from './callback.js';
import type { Cancel } from './time/clock.js';

const watched = new WeakMap<AbortSignal, { callbacks: Set<() => void>; listener: () => void }>();

/**
 * Calls back when a signal that is not yet aborted aborts. All callbacks share one listener, so a thousand
 * dials under one signal cause no leak warning.
 */
export function onAbort(signal: AbortSignal | undefined, callback: () => void): Cancel {
  if (!signal) return ignore;
  let watch = watched.get(signal);
  if (!watch) {
    const callbacks = new Set<() => void>();
    const listener = (): void => {
      for (const each of callbacks) each();
    };
    watch = { callbacks, listener };
    watched.set(signal, watch);
    signal.addEventListener('abort', listener, { once: true });
  }
  const { callbacks, listener } = watch;
  const entry = (): void => callback();
  callbacks.add(entry);
  return () => {
    if (!callbacks.delete(entry) || callbacks.size > 0) return;
    watched.delete(signal);
    signal.removeEventListener('abort', listener);
  };
}

/**
 * Runs work under a signal that aborts when either of these does. Unlike `AbortSignal.any` on Node 20, it leaves no record
 * on them, which would pile up on one that is long-lived.
 */
export async function underEither<T>(
  own: AbortSignal,
  callers: AbortSignal | undefined,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const either = new AbortController();
  const unlinks = [own, callers].map((signal) => {
    const follow = (): void => either.abort(signal?.reason);
    if (signal?.aborted) follow();
    return onAbort(signal, follow);
  });
  try {
    return await work(either.signal);
  } finally {
    for (const unlink of unlinks) unlink();
  }
}
