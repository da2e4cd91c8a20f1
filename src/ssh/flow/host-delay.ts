// OpenSSH before 10 leaves Nagle's algorithm on until a connection's first command starts. On a long link that holds
// its window adjustments and small replies for a round trip.
import { ignore } from '../../core/callback.js';
import type { Connection } from '../connection.js';
import { type Liveness, NEAR_MS } from '../liveness.js';

/** A TCP segment holds 1,460 bytes on most links, and the smallest reply to a ping takes 28. */
const PINGS_PER_SEGMENT = 53;
/** The pings then add under 1% to an upload. */
const BYTES_PER_NUDGE = 512 * 1024;

/**
 * Frees the window adjustments that such a host holds back, which would halve an upload. Nagle's algorithm never delays
 * a full segment, so we ask for enough replies to fill one.
 */
export class WindowNudge {
  readonly #connection: Connection;
  readonly #liveness: Liveness;
  #nudgedAtBytes = 0;

  constructor(connection: Connection, liveness: Liveness) {
    this.#connection = connection;
    this.#liveness = liveness;
  }

  /** An upload has used up its window, and the tunnel has sent this much in all. */
  blocked(sentBytes: number): void {
    if (this.#liveness.baseRttMs <= NEAR_MS || sentBytes - this.#nudgedAtBytes < BYTES_PER_NUDGE) return;
    this.#nudgedAtBytes = sentBytes;
    // Not through `Liveness`, since they measure nothing.
    for (let count = 0; count < PINGS_PER_SEGMENT; count++) this.#connection.ping(ignore, false);
  }
}
