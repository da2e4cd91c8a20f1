// How large a socket's receive window should be. Pure: window.ts measures, and acts.

/** What ssh2 grants when it opens a channel. */
export const INITIAL_WINDOW_BYTES = 2 * 1024 * 1024;
export const MIN_WINDOW_BYTES = 64 * 1024;
/** The least that a queue on the link shrinks a window to. */
const FLOOR_BYTES = 256 * 1024;

/** One socket's share of a round trip. */
export interface Sample {
  windowBytes: number;
  receivedBytes: number;
  /** What its reader has not yet taken. */
  unreadBytes: number;
  rttMs: number;
  /** The round trip with nothing queued. */
  baseRttMs: number;
  /** Whether uploads were in flight, so that a queue may be theirs. */
  uploading: boolean;
}

export function nextWindow(sample: Sample, maxBytes: number): number {
  return Math.floor(Math.min(maxBytes, wanted(sample)));
}

function wanted({ windowBytes, receivedBytes, unreadBytes, rttMs, baseRttMs, uploading }: Sample): number {
  const queueMs = rttMs - baseRttMs;
  const toleratedMs = Math.max(10, baseRttMs / 3);
  const shrunk = (factor: number, floorBytes: number): number =>
    Math.max(Math.min(windowBytes, floorBytes), windowBytes * factor);

  // The link or sshd is the limit. More credit would only lengthen the queue that other sockets wait in.
  if (queueMs > toleratedMs) {
    const factor = Math.max(0.75, (baseRttMs + toleratedMs) / rttMs);
    return shrunk(factor, uploading ? INITIAL_WINDOW_BYTES : FLOOR_BYTES);
  }
  // The reader or the target is the limit: give the budget back.
  if (unreadBytes > windowBytes / 2 || receivedBytes < windowBytes / 3)
    return shrunk(0.9, INITIAL_WINDOW_BYTES);
  const windowIsTheLimit = receivedBytes > windowBytes * 0.6 && unreadBytes < windowBytes / 4;
  return windowIsTheLimit && queueMs < toleratedMs / 2 ? windowBytes * 1.5 : windowBytes;
}
