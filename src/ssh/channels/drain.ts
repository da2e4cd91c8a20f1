import type { DrainLimit } from '../../core/dialer.js';
import type { TunnelError } from '../../core/errors.js';
import { afterRunTime, afterWallTime, type Cancel } from '../../core/time/clock.js';
import type { Liveness } from '../liveness.js';
import type { Channel } from './channel.js';

/** How long a host has, beside three round trips, to confirm the close of the sockets that a drain has cut. */
const CONFIRM_MS = 500;

/**
 * The last stretch of a tunnel's life, in three stages:
 *
 * 1. `ending`: its sockets are told. They and its commands may end by themselves, for as long as the limit says.
 * 2. `confirming`: the rest are cut, and the host has a moment to confirm that it has passed on what they wrote.
 * 3. `delivering`: under a patient limit, it waits for written bytes while the host keeps taking them.
 */
export class Drain {
  readonly #channels: Set<Channel>;
  readonly #liveness: Liveness;
  readonly #error: TunnelError;
  readonly #done: () => void;
  readonly #timers: Cancel[] = [];
  #stage: 'ending' | 'confirming' | 'delivering' | 'over' = 'ending';
  #patient = true;
  #cancelConfirming: Cancel | undefined;

  constructor(channels: Iterable<Channel>, liveness: Liveness, error: TunnelError, done: () => void) {
    this.#channels = new Set(channels);
    this.#liveness = liveness;
    this.#error = error;
    this.#done = done;
    for (const channel of this.#channels) channel.tell('draining');
  }

  /** How many sockets have lost written bytes. Ask once the tunnel has ended. */
  get undelivered(): number {
    return [...this.#channels].filter((channel) => channel.lostBytes).length;
  }

  /** Of several limits, the one that ends first holds. */
  limit({ ms, patient }: DrainLimit): void {
    if (ms === 0) this.#cut(patient);
    else this.#timers.push(afterWallTime(ms, () => this.#cut(patient)));
    this.review();
  }

  /** Call it when a channel has changed. */
  review(): void {
    if (this.#stage === 'over') return;
    for (const channel of this.#channels) {
      if (channel.gone && !channel.lostBytes) this.#channels.delete(channel);
      else if (this.#waitsFor(channel)) return;
    }
    if (this.#stage === 'ending') this.#cut(this.#patient);
    else this.#done();
  }

  stop(): void {
    this.#stage = 'over';
    for (const cancel of this.#timers) cancel();
    this.#cancelConfirming?.();
  }

  #waitsFor(channel: Channel): boolean {
    if (this.#stage === 'ending') return channel.holdsDrain;
    return this.#stage === 'confirming' ? channel.awaitsHost : this.#patient && channel.delivering;
  }

  #cut(patient: boolean): void {
    if (this.#stage === 'over') return;
    // The end of patience cuts more sockets, and the host has a moment to confirm those too.
    if (this.#stage !== 'ending' && (patient || !this.#patient)) return;
    this.#stage = 'confirming';
    this.#patient &&= patient;
    for (const channel of [...this.#channels]) channel.evict(this.#error, this.#patient);
    this.review();
    this.#awaitConfirmations();
  }

  #awaitConfirmations(): void {
    if (this.#stage === 'over') return;
    // A host that answers this, and has not confirmed an earlier close, still holds bytes for that target.
    this.#liveness.ping(() => this.#channels.forEach((channel) => channel.doubtDelivery()));
    this.#cancelConfirming?.();
    this.#cancelConfirming = afterRunTime(CONFIRM_MS + 3 * this.#liveness.baseRttMs, () => {
      this.#stage = 'delivering';
      this.review();
    });
  }
}
