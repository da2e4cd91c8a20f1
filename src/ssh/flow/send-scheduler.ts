import { Queue } from '../../core/queue.js';
import { RecentBytes } from '../../core/time/recent-bytes.js';
import type { Connection } from '../connection.js';
import type { Liveness } from '../liveness.js';

const TURN_BYTES = 64 * 1024;
const MIN_PING_SPACING_BYTES = 8 * 1024;
const MAX_PING_SPACING_BYTES = 4 * 1024 * 1024;
const PINGS_PER_SECOND = 16;

/** A channel with something to send. */
export interface Upload {
  /** Sends up to `maxBytes`. If more is left, it calls `enqueue` again. */
  send(maxBytes: number): void;
}

/**
 * Shares a connection among its uploads, in turns, and stops while the connection is congested.
 *
 * It also sets pings among the data. On a slow link, megabytes wait in the kernel, the host has nothing to say
 * meanwhile, and a ping sent last is answered last. The replies to these show that the upload is moving.
 */
export class SendScheduler {
  /** All payload bytes so far. */
  sentBytes = 0;
  /** Those ahead of a ping that is yet to be answered. */
  unconfirmedBytes = 0;
  readonly #connection: Connection;
  readonly #liveness: Liveness;
  readonly #turns = new Queue<Upload>();
  #pumping = false;
  #bytesSincePing = 0;
  #spacingBytes = MIN_PING_SPACING_BYTES;
  readonly #confirmed = new RecentBytes(1000);

  constructor(connection: Connection, liveness: Liveness) {
    this.#connection = connection;
    this.#liveness = liveness;
  }

  enqueue(upload: Upload): void {
    this.#turns.push(upload);
    this.pump();
  }

  pump(): void {
    if (this.#pumping) return;
    this.#pumping = true;
    while (this.#turns.length > 0 && !this.#connection.congested) {
      this.#turns.shift()?.send(Math.min(TURN_BYTES, this.#spacingBytes));
    }
    this.#pumping = false;
  }

  sent(bytes: number): void {
    this.sentBytes += bytes;
    this.#liveness.trafficBytes += bytes;
    this.#bytesSincePing += bytes;
    if (this.#bytesSincePing < this.#spacingBytes) return;
    const covered = this.#bytesSincePing;
    this.#bytesSincePing = 0;
    this.unconfirmedBytes += covered;
    this.#liveness.ping(() => this.#confirm(covered));
  }

  #confirm(covered: number): void {
    this.unconfirmedBytes -= covered;
    const spacingBytes = Math.floor(this.#confirmed.add(covered) / PINGS_PER_SECOND);
    this.#spacingBytes = Math.max(MIN_PING_SPACING_BYTES, Math.min(MAX_PING_SPACING_BYTES, spacingBytes));
  }
}
