import { afterWallTime } from './clock.js';
import { boundedWait } from './deadline.js';

/** Rejects with the signal's reason if that aborts first. */
export function sleep(ms: number, signal: AbortSignal): Promise<void> {
  return boundedWait({ signal, start: (resolve) => afterWallTime(ms, resolve) });
}
