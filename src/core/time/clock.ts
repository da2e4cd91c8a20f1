import { detached } from '../context.js';

/** Undoes what returned it. Calling it again, or late, does nothing. */
export type Cancel = () => void;

const SLICES = 8;
/** Timers run this late on a busy machine with no pause to blame. */
const JITTER_MS = 20;

export function afterWallTime(ms: number, fire: () => void): Cancel {
  const timer = setTimeout(fire, ms);
  return () => clearTimeout(timer);
}

/** For a timer that outlives the call which sets it. */
export function backgroundTimer(ms: number, fire: () => void): Cancel {
  return detached(() => afterWallTime(Math.ceil(ms), fire));
}

/**
 * A timer that counts only the time in which this process ran, for deadlines that blame a peer.
 *
 * It waits in slices. One that ends far too late spanned a pause (a blocked event loop, SIGSTOP, a frozen
 * function) and counts for a quarter of its length: little enough that a handshake still has time for its
 * round trips, and enough that the wait ends in a process that is always late.
 */
export function afterRunTime(ms: number, fire: () => void): Cancel {
  const fullSliceMs = Math.ceil(ms / SLICES);
  let leftMs = ms;
  let timer: NodeJS.Timeout | undefined;
  let immediate: NodeJS.Immediate | undefined;

  const wait = (sliceMs: number): void => {
    const startedAt = performance.now();
    timer = setTimeout(() => {
      const tookMs = performance.now() - startedAt;
      const paused = tookMs > sliceMs + Math.max(JITTER_MS, fullSliceMs / 2);
      leftMs -= paused ? fullSliceMs / 4 : tookMs;
      if (leftMs > 0) wait(Math.min(fullSliceMs, Math.ceil(leftMs)));
      // Timers run before I/O, and the answer may be waiting in the kernel.
      else immediate = setImmediate(fire);
    }, sliceMs);
  };
  wait(fullSliceMs);

  return () => {
    // Node keeps its list for this duration only after a timer that is unref'd. Each dial would build it anew.
    clearTimeout(timer?.unref());
    if (immediate) clearImmediate(immediate);
  };
}
