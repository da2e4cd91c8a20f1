import { boundedWait, type CallerLimits } from '../../core/time/deadline.js';
import { asError, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import type { Channel } from '../../ssh/channels/channel.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { describeRequest, unansweredOpen } from '../../ssh/channels/pending-opens.js';
import { Race } from './race.js';
import { deadEnd, noHost } from './no-host.js';
import type { Entry, HostSet } from '../hosts/host-set.js';
import type { Route } from './routing.js';
import { Supervisor } from '../hosts/supervisor.js';

const log = logger('pool');

/** A racing dial excludes hosts of its own, so it waits in a queue of its own. */
type QueueKey = string | Race;

/** Gives each dial a tunnel, and keeps those in queue that have to wait for one. */
export class Dispatcher {
  races = 0;
  readonly #hosts: HostSet;
  readonly #maxWaiting: number;
  /** Dials whose opens are in flight, by the hosts that they have tried. */
  readonly #opening = new Map<Supervisor, Set<Race>>();
  readonly #active = new Map<Race, Supervisor[]>();
  readonly #queues = new Map<QueueKey, Set<Race>>();
  readonly #waiting = new Map<Race, QueueKey>();
  #woken = false;

  constructor(hosts: HostSet, maxWaiting: number) {
    this.#hosts = hosts;
    this.#maxWaiting = maxWaiting;
  }

  open<T>(
    request: ChannelRequest,
    route: Route,
    limits: CallerLimits & { defaultMs: number },
    use: (channel: Channel) => T,
  ): Promise<T> {
    let dial: Race;
    return boundedWait({
      signal: limits.signal,
      timeoutMs: limits.timeoutMs,
      defaultMs: limits.defaultMs,
      late: (ms) => this.#explainLate(dial, ms),
      start: (resolve, reject) => {
        dial = new Race(request, route, {
          opened: (channel) => resolve(use(channel)),
          failed: (error) => {
            this.#forget(dial);
            reject(error);
          },
          dropped: () => this.#review(dial),
        });
        this.#admit(dial);
        return () => this.#forget(dial);
      },
    });
  }

  /** A host's tunnels have changed: its dials may have to race, or no longer. */
  hostChanged(host: Supervisor): void {
    for (const dial of [...(this.#opening.get(host) ?? [])]) this.#review(dial);
    this.wake();
  }

  /** The hosts have changed, and with them who shares a queue. */
  membershipChanged(): void {
    for (const dial of [...this.#waiting.keys()]) this.#enqueue(dial);
    this.wake();
  }

  /** Lets the queues move, once the change that calls for it is complete. */
  wake(): void {
    if (this.#woken || this.#waiting.size === 0) return;
    this.#woken = true;
    queueMicrotask(() => {
      this.#woken = false;
      this.#advance();
    });
  }

  failAll(error: TunnelError): void {
    for (const dial of [...this.#active.keys()]) dial.fail(error);
  }

  #admit(dial: Race): void {
    // Those who were woken come first, and may leave the queue empty.
    if (this.#woken) this.#advance();
    this.#active.set(dial, []);
    if (this.#place(dial)) return;
    if (this.#waiting.size < this.#maxWaiting) {
      this.#enqueue(dial);
      return;
    }
    const message = `no tunnel for ${describeRequest(dial.request)}, and ${this.#waiting.size} dials wait already (limits.waitingDials)`;
    dial.fail(new TunnelError('overloaded', message, { phase: 'wait' }));
  }

  #review(dial: Race): void {
    if (!this.#active.has(dial)) return;
    if (dial.stuck) this.#enqueue(dial);
    else this.#dequeue(dial);
    this.wake();
  }

  #advance(): void {
    for (const queue of this.#queues.values()) {
      for (const dial of queue) if (!this.#place(dial)) break;
    }
  }

  /** Starts an open, or fails the dial. False if it has to wait. */
  #place(dial: Race): boolean {
    try {
      const choice = dial.route.choose(dial.isNewHost);
      const host = choice.host ?? dial.renewedHost();
      // The caller's `route` may have closed the pool, or aborted the dial.
      const tried = this.#active.get(dial);
      if (!tried) return true;
      if (host?.tunnel) {
        this.#dequeue(dial);
        if (dial.opening) {
          this.races++;
          log(`${describeRequest(dial.request)}: its tunnel is silent, so the dial races on ${host.name}`);
        }
        tried.push(host);
        this.#opening.set(host, (this.#opening.get(host) ?? new Set<Race>()).add(dial));
        dial.openOn(host, host.tunnel);
        return true;
      }
      if (dial.opening) return false;
      const headline = `no tunnel for ${describeRequest(dial.request)}`;
      if (choice.deadEnd) throw deadEnd(headline, choice.deadEnd);
      if (this.#allFailedPermanently(choice.candidates))
        throw noHost(headline, choice.candidates, this.#hosts);
      return false;
    } catch (error) {
      dial.fail(asError(error));
      return true;
    }
  }

  #allFailedPermanently(candidates: readonly Entry[]): boolean {
    if (candidates.length === 0) return false;
    if (candidates === this.#hosts.all) return this.#hosts.failedPermanentlyCount === candidates.length;
    return candidates.every((entry) => entry.failedPermanently);
  }

  #explainLate(dial: Race, ms: number): Error {
    if (dial.opening && dial.host) return unansweredOpen(dial.host.settings, dial.request, ms);
    const target = describeRequest(dial.request);
    try {
      const { candidates } = dial.route.choose(() => false);
      const full = candidates.find(
        (entry) => entry instanceof Supervisor && entry.tunnel && entry.slots.full,
      );
      if (!full) return noHost(`no tunnel for ${target} within ${formatMs(ms)}`, candidates, this.#hosts);
      const message = `${full.name}: the dial to ${target} waited ${formatMs(ms)} for a socket to close (limits.socketsPerHost)`;
      return new TunnelError('timeout', message, { phase: 'wait', host: full.name });
    } catch (error) {
      return asError(error);
    }
  }

  #enqueue(dial: Race): void {
    this.#dequeue(dial);
    const key = dial.opening ? dial : dial.route.key();
    this.#waiting.set(dial, key);
    this.#queues.set(key, (this.#queues.get(key) ?? new Set<Race>()).add(dial));
  }

  #dequeue(dial: Race): void {
    const key = this.#waiting.get(dial);
    if (key === undefined) return;
    this.#waiting.delete(dial);
    removeFrom(this.#queues, key, dial);
  }

  #forget(dial: Race): void {
    const tried = this.#active.get(dial);
    if (!tried) return;
    this.#active.delete(dial);
    for (const host of tried) removeFrom(this.#opening, host, dial);
    this.#dequeue(dial);
    dial.cancel();
  }
}

function removeFrom<Key>(sets: Map<Key, Set<Race>>, key: Key, dial: Race): void {
  const set = sets.get(key);
  if (set?.delete(dial) && set.size === 0) sets.delete(key);
}
