import { MAX_TIMER_MS } from '../core/check.js';
import { afterRunTime, afterWallTime, type Cancel } from '../core/time/clock.js';
import type { Connection } from './connection.js';

/** A ping beside less traffic than this measures the link, and not a queue of our own making. */
const QUIET_BYTES = 32 * 1024;
const QUIET_SAMPLES = 3;
const GRID_STEPS = 15;

export interface LivenessOptions {
  keepalive: { intervalMs: number; timeoutMs: number };
  /** An upper bound of the round trip, to go by until the first ping is back. */
  firstGuessMs: number;
  dead(): void;
}

/**
 * Whether a tunnel is alive, and how far away. Any byte is a sign of life: on a busy tunnel the reply to a
 * ping may queue behind data for longer than any deadline.
 */
export class Liveness {
  /** The latest round trip. */
  rttMs: number;
  /** The round trip with nothing queued. */
  baseRttMs: number;
  /** Payload bytes in both directions. The scheduler and the window tuner add to it. */
  trafficBytes = 0;
  readonly #connection: Connection;
  readonly #options: LivenessOptions;
  readonly #expectations = new Set<() => void>();
  #quietSamples: number[] = [];
  #pingsInFlight = 0;

  #lastHeardAt = performance.now();
  #cancelKeepalive: Cancel | undefined;

  constructor(connection: Connection, options: LivenessOptions) {
    this.#connection = connection;
    this.#options = options;
    this.rttMs = this.baseRttMs = options.firstGuessMs;
    this.#keepAlive();
  }

  get lastHeardAt(): number {
    return this.#lastHeardAt;
  }

  heard(): void {
    this.#lastHeardAt = performance.now();
    if (this.#expectations.size === 0) return;
    for (const met of [...this.#expectations]) if (this.#expectations.delete(met)) met();
  }

  ping(replied?: (rttMs: number) => void, idle = false): void {
    const sentAt = performance.now();
    const trafficBefore = this.trafficBytes;

    // Pings that overlap wait in the same queue, or through the same pause, and are no independent samples.
    const alone = this.#pingsInFlight++ === 0;
    this.#connection.ping(() => {
      this.#pingsInFlight--;
      const rttMs = (this.rttMs = performance.now() - sentAt);
      if (alone && this.trafficBytes - trafficBefore < QUIET_BYTES) {
        // The least of a few, so that a pause of this process is outvoted, and a longer route is not.
        this.#quietSamples = [...this.#quietSamples, rttMs].slice(-QUIET_SAMPLES);
        if (this.#quietSamples.length === QUIET_SAMPLES) this.baseRttMs = Math.min(...this.#quietSamples);
      }
      this.baseRttMs = Math.min(this.baseRttMs, rttMs);
      replied?.(rttMs);
    }, idle);
  }

  /** Pings. Calls `silent` if no byte arrives within `ms`, and `spoke` at the next byte, however late. */
  challenge(ms: number, silent: () => void, spoke: () => void, idle = false): Cancel {
    this.ping(undefined, idle);
    const cancelTimer = afterRunTime(ms, silent);
    const met = (): void => {
      cancelTimer();
      spoke();
    };
    this.#expectations.add(met);
    return () => {
      cancelTimer();
      this.#expectations.delete(met);
    };
  }

  stop(): void {
    this.#cancelKeepalive?.();
  }

  #keepAlive(): void {
    const { intervalMs, timeoutMs } = this.#options.keepalive;
    // Tunnels that are due at about the same time ping in one turn. Waking up costs more than a ping does.
    const gridMs = intervalMs / GRID_STEPS;
    const dueAt = this.#lastHeardAt + intervalMs;
    const now = performance.now();
    const again = (): void => this.#keepAlive();
    this.#cancelKeepalive =
      dueAt > now
        ? afterWallTime(Math.min(MAX_TIMER_MS, Math.ceil(Math.ceil(dueAt / gridMs) * gridMs - now)), again)
        : this.challenge(timeoutMs, () => this.#options.dead(), again, true);
  }
}
