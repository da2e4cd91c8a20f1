// How large a socket's receive window should be. Pure: window-tuner.ts measures, and receive-window.ts acts.
import { isOpenSshBefore10 } from '../quirks.js';

/** What ssh grants, and what a socket opens with while there are few. */
export const USUAL_WINDOW_BYTES = 2 * 1024 * 1024;
export const MIN_WINDOW_BYTES = 64 * 1024;
/** The least that a socket opens with, or that a queue on the link shrinks it to, unless `windowBytes` is less. */
export const FLOOR_BYTES = 256 * 1024;

/**
 * The most credit that may lie unused in sshd. It reads ahead from the target by all that it is granted, and
 * copies its whole buffer each time that grows, so a few megabytes more than it can send stall it for seconds.
 */
const HEADROOM_BYTES = 1.5 * 1024 * 1024;

/** V8 stops a process that takes in hundreds of megabytes a second for about this long, many times a second. */
export const PAUSE_MS = 20;
const MAX_PAUSE_BYTES = 4 * 1024 * 1024;

/**
 * The largest window that a server bears. Whenever TCP holds OpenSSH 9.2 up for a moment, the credit in flight
 * lands in that buffer, and the stall grows with the square of the window: seconds, at 16 MiB. 10.5 bears that.
 */
export function windowCeiling(serverVersion: string): number {
  return isOpenSshBefore10(serverVersion) ? 7.5 * 1024 * 1024 : Infinity;
}

/** What happened on one socket while a ping was in flight. */
export interface Sample {
  windowBytes: number;
  receivedBytes: number;
  /** Its rate since the sample before. */
  bytesPerMs: number;
  /** Whether a queue on the link has ever shrunk it below the usual size. */
  hasQueued: boolean;
  /** What its reader has not yet taken. */
  unreadBytes: number;
  rttMs: number;
  previousRttMs: number;
  /** The round trip with nothing queued. */
  baseRttMs: number;
  /** Whether the tunnel carried an upload, which may explain a late reply. */
  uploading: boolean;
  /** Whether the event loop here was busy, which may too. */
  lagging: boolean;
}

export function nextWindow(sample: Sample, maxBytes: number): number {
  return Math.floor(Math.min(maxBytes, Math.max(forLink(sample), forPauses(sample))));
}

/** Where this process is the limit, the host needs credit to work ahead while it pauses. */
function forPauses({ windowBytes, unreadBytes, bytesPerMs, lagging }: Sample): number {
  const readerKeepsUp = unreadBytes < windowBytes / 4;
  return lagging && readerKeepsUp ? Math.min(MAX_PAUSE_BYTES, bytesPerMs * PAUSE_MS) : 0;
}

function forLink(sample: Sample): number {
  const { windowBytes, receivedBytes, unreadBytes, rttMs, previousRttMs, baseRttMs } = sample;
  const toleratedMs = Math.max(10, baseRttMs / 3);
  const shrunk = (bytes: number, floorBytes: number): number =>
    Math.max(Math.min(windowBytes, floorBytes), bytes);

  // The link is the limit, and more credit only lengthens the queue that other sockets wait in. One late reply
  // may be a hiccup of this process. Two are a queue.
  const swollenMs = Math.min(rttMs, previousRttMs);
  if (swollenMs > baseRttMs + toleratedMs) {
    const fitting =
      Math.min(windowBytes, Math.max(receivedBytes, windowBytes / 2)) *
      ((baseRttMs + toleratedMs) / swollenMs);
    return shrunk(fitting, sample.uploading || sample.lagging ? USUAL_WINDOW_BYTES : FLOOR_BYTES);
  }

  // The reader, the target or sshd is the limit: give the budget back.
  const carriedBytes = receivedBytes * Math.min(1, (baseRttMs * 1.2) / rttMs);
  const usefulBytes = unreadBytes > windowBytes / 2 ? 0 : carriedBytes + HEADROOM_BYTES;
  if (usefulBytes < windowBytes) return shrunk(Math.max(usefulBytes, windowBytes * 0.8), USUAL_WINDOW_BYTES);

  const windowIsTheLimit = receivedBytes > windowBytes / 2 && unreadBytes < windowBytes / 4;
  const linkHasRoom = rttMs < baseRttMs + toleratedMs / 2;
  // A window that fills its link would only build the same queue again if it doubled.
  const smallStep = sample.hasQueued ? 1.25 : 2;
  const step = windowBytes < USUAL_WINDOW_BYTES ? smallStep : 1.5;
  return windowIsTheLimit && linkHasRoom ? Math.min(usefulBytes, windowBytes * step) : windowBytes;
}
