import { MAX_TIMER_MS } from '../core/check.js';
import { detached } from '../core/context.js';
import { afterRunTime, afterWallTime, type Cancel } from '../core/time/clock.js';
import type { Connection } from './connection.js';

/** A ping beside less traffic than this measures the link, and not a queue of our own making. */
const QUIET_BYTES = 32 * 1024;
const QUIET_SAMPLES = 3;
/** A further ping is neither sent nor counted. It could only be answered after all of these. */
const MAX_PINGS_IN_FLIGHT = 8192;
const GRID_STEPS = 15;
/** Round trips up to this count as no distance. */
export const NEAR_MS = 10;
/** A busy moment here or on the host can hold up one reply, but hardly a handshake and a ping both by this much. */
const SURELY_FAR_MS = 150;
/** No socket can be at this path. A host refuses it, if only because it does not know this kind of channel. */
const NOWHERE = { path: '/' };

export interface LivenessOptions {
  keepalive: { intervalMs: number; timeoutMs: number };
  /** Whether it may send any. */
  pings: boolean;
  /** An upper bound of the round trip, to go by until the first ping is back. */
  firstGuessMs: number;
  /** Asked once when keepalive's time is up: for how much longer something else may explain the silence. */
  excuseMs(): number;
  keepaliveSent(): void;
  dead(): void;
  /** Any ping was answered. */
  replied(): void;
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
  #quietSamples: number[] = [];
  #pingsInFlight = 0;
  /** The pings that were in flight when the host answered a later request. While there are any, knocks replace pings. */
  #ignoredPings = 0;
  /** Since when a ping has been in flight with no reply to any. */
  #awaitingReplySince = 0;
  #previousRttMs = 0;
  #replies = 0;
  #lastHeardAt = performance.now();
  #cancelKeepalive: Cancel | undefined;
  #awaitingByte = false;

  constructor(connection: Connection, options: LivenessOptions) {
    this.#connection = connection;
    this.#options = options;
    this.rttMs = this.baseRttMs = options.firstGuessMs;
    this.#keepAlive();
  }

  get lastHeardAt(): number {
    return this.#lastHeardAt;
  }

  /** The round trip with what is queued now. One slow reply may only have met a pause of this process. */
  get delayMs(): number {
    return Math.max(
      Math.min(this.rttMs, this.#previousRttMs),
      this.#pingsInFlight > 0 ? performance.now() - this.#awaitingReplySince : 0,
    );
  }

  /** The base round trip, once it is known well enough to route by. */
  get distanceMs(): number | undefined {
    const plain = this.baseRttMs <= NEAR_MS || this.baseRttMs >= SURELY_FAR_MS;
    return this.#replies >= (plain ? 1 : QUIET_SAMPLES) ? this.baseRttMs : undefined;
  }

  /** Pings are turned off, so it takes the tunnel to be alive. */
  get pingless(): boolean {
    return !this.#options.pings;
  }

  /** Call it at the host's first answer. Some devices ignore pings, and then that answer is to a later request. */
  answered(): void {
    if (this.#replies > 0) return;
    this.#ignoredPings = this.#pingsInFlight;
    this.#pingsInFlight = 0;
  }

  /** Asks for a channel that cannot exist, which even a host that ignores pings answers. */
  knock(answered: () => void): void {
    this.#connection.open(NOWHERE, 0, (result) => {
      if (!('code' in result)) result.close();
      answered();
    });
  }

  heard(): void {
    this.#lastHeardAt = performance.now();
    if (!this.#awaitingByte) return;
    this.stop();
    this.#keepAlive();
  }

  /** Takes the first samples of the round trip, one after another, and only one if the host is near. */
  measure(samples = QUIET_SAMPLES): void {
    if (this.pingless) return;
    this.sendPing(() => {
      if (samples > 1 && this.baseRttMs > NEAR_MS) this.measure(samples - 1);
    });
  }

  /** While it is `pingless`, the time of a round trip stands in for the reply. */
  ping(replied?: (rttMs: number) => void): void {
    if (!this.pingless) this.sendPing(replied);
    else if (replied) detached(() => setTimeout(replied, this.baseRttMs, this.baseRttMs).unref());
  }

  sendPing(replied?: (rttMs: number) => void, idle = false): void {
    if (this.#pingsInFlight >= MAX_PINGS_IN_FLIGHT) return;
    const sentAt = performance.now();
    const trafficBefore = this.trafficBytes;

    // Pings that overlap wait in the same queue, or through the same pause, and are no independent samples.
    const alone = this.#pingsInFlight++ === 0;
    if (alone) this.#awaitingReplySince = sentAt;
    const knocks = this.#ignoredPings > 0;
    const onReply = (): void => {
      if (!knocks) {
        // The host does answer pings, so any that it seemed to ignore are only late.
        this.#pingsInFlight += this.#ignoredPings;
        this.#ignoredPings = 0;
      }
      this.#pingsInFlight--;
      this.#previousRttMs = this.rttMs;
      this.#awaitingReplySince = performance.now();
      const rttMs = (this.rttMs = this.#awaitingReplySince - sentAt);
      if (alone && this.trafficBytes - trafficBefore < QUIET_BYTES) {
        // The least of a few, so that a pause of this process is outvoted, and a longer route is not.
        this.#quietSamples = [...this.#quietSamples, rttMs].slice(-QUIET_SAMPLES);
        if (this.#quietSamples.length === QUIET_SAMPLES) this.baseRttMs = Math.min(...this.#quietSamples);
      }
      this.baseRttMs = Math.min(this.baseRttMs, rttMs);
      this.#replies++;
      this.#options.replied();
      replied?.(rttMs);
    };
    if (knocks) this.knock(onReply);
    else this.#connection.ping(onReply, idle);
  }

  /** Keepalive counts from now. */
  restart(): void {
    this.stop();
    this.#lastHeardAt = performance.now();
    this.#keepAlive();
  }

  stop(): void {
    this.#awaitingByte = false;
    this.#cancelKeepalive?.();
  }

  #keepAlive(): void {
    if (this.pingless) return;
    const { intervalMs } = this.#options.keepalive;
    // Tunnels that are due at about the same time ping in one turn. Waking up costs more than a ping does.
    const gridMs = intervalMs / GRID_STEPS;
    const dueAt = this.#lastHeardAt + intervalMs;
    const waitMs = Math.ceil(Math.ceil(dueAt / gridMs) * gridMs - performance.now());
    this.#cancelKeepalive = afterWallTime(Math.max(1, Math.min(MAX_TIMER_MS, waitMs)), () => {
      if (this.#lastHeardAt + intervalMs > performance.now()) this.#keepAlive();
      else this.#sendKeepalive();
    });
  }

  #sendKeepalive(): void {
    this.#awaitingByte = true;
    this.sendPing(undefined, true);
    this.#options.keepaliveSent();
    this.#cancelKeepalive = afterRunTime(this.#options.keepalive.timeoutMs, () => {
      const excuseMs = this.#options.excuseMs();
      if (excuseMs > 0) this.#cancelKeepalive = afterRunTime(excuseMs, () => this.#options.dead());
      else this.#options.dead();
    });
  }
}
