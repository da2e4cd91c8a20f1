import { detached } from '../../core/context.js';
import { asError, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import { boundedWait, type CallerLimits } from '../../core/time/deadline.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { describeRequest, unansweredOpen } from '../../ssh/channels/pending-opens.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { type Entry, type HostSet, isFree } from '../hosts/host-set.js';
import { Supervisor } from '../hosts/supervisor.js';
import type { PoolSettings } from '../options.js';
import { deadEnd, noHost } from './no-host.js';
import { Outliers } from './outliers.js';
import { DialQueue } from './queue.js';
import { Race, type RaceContext } from './race.js';
import { RouteSweep } from './route-sweep.js';
import type { Choice, Route } from './routing.js';

/** Waiting dials are routed for this long at a time, and then the event loop runs. */
const SLICE_MS = 10;

interface Active {
  reject(error: Error): void;
  /** The hosts on which it has opened. */
  hosts: Supervisor[];
  /** As of its last routing. */
  candidates?: readonly Entry[];
}

/** Gives each dial a tunnel, and queues those that have to wait for one. */
export class Dispatcher {
  readonly #hosts: HostSet;
  readonly #settings: PoolSettings;
  readonly #queue: DialQueue;
  readonly #raceContext: RaceContext;
  readonly #active = new Map<Race, Active>();
  readonly #openingOn = new Map<Supervisor, Set<Race>>();
  /** `soon` is at the end of this tick, and `later` in the next turn of the event loop. */
  #pass: 'none' | 'soon' | 'later' = 'none';
  readonly #sweep: RouteSweep | undefined;

  constructor(hosts: HostSet, settings: PoolSettings) {
    this.#hosts = hosts;
    this.#settings = settings;
    this.#queue = new DialQueue(hosts);
    this.#sweep =
      settings.route &&
      new RouteSweep({
        queue: this.#queue,
        isBusy: () => this.#pass !== 'none',
        place: (race) => this.#place(race),
        reroute: (race) => this.#review(race),
      });
    this.#raceContext = {
      hedgeMs: settings.hedgeMs,
      outliers: new Outliers(),
      opening: (race, host) => {
        if (race.opening) settings.totals.races++;
        this.#queue.remove(race);
        this.#active.get(race)?.hosts.push(host);
        this.#openingOn.set(host, (this.#openingOn.get(host) ?? new Set<Race>()).add(race));
      },
      changed: (race) => this.#review(race),
    };
  }

  /** `use` gets the channel in the instant in which it opens, before its first byte, and in the caller's context. */
  open<T>(
    request: ChannelRequest,
    route: Route,
    limits: CallerLimits & { defaultMs: number },
    use: (channel: Channel) => T,
  ): Promise<T> {
    let race: Race;
    return boundedWait({
      signal: limits.signal,
      timeoutMs: limits.timeoutMs,
      defaultMs: limits.defaultMs,
      late: (ms) => this.#explainLate(race, ms),
      start: (resolve, reject) => {
        race = new Race(request, route, this.#raceContext, (channel) => resolve(use(channel)));
        // Those who have a new chance come first.
        if (this.#pass === 'soon') this.#advance();
        this.#active.set(race, { reject, hosts: [] });
        if (this.#pass === 'none') this.#place(race);
        else this.#queue.reroute(race);
        return () => this.#forget(race);
      },
    });
  }

  /** A host's state or tunnels have changed: its dials may have to race, or no longer. */
  hostChanged(host: Supervisor): void {
    for (const race of this.#openingOn.get(host) ?? []) this.#review(race);
    this.offer(host);
  }

  /** Lets the waiting dials know of a host that has become free, or has changed in some other way. */
  offer(host: Supervisor): void {
    if (this.#queue.empty) return;
    if (host.failedPermanently || isFree(host)) this.#queue.wake(host);
    this.#advanceSoon();
    this.#sweep?.request(isFree(host));
  }

  membershipChanged(): void {
    if (this.#queue.empty) return;
    for (const race of this.#queue.all()) {
      if (race.route.question === undefined || race.tried.length > 0) this.#queue.reroute(race);
    }
    this.#sweep?.request(true);
    this.#advanceSoon();
  }

  isAwaited(host: Supervisor): boolean {
    return this.#queue.isAwaited(host);
  }

  close(error: TunnelError): void {
    for (const race of [...this.#active.keys()]) this.#fail(race, error);
    this.#sweep?.stop();
  }

  #review(race: Race): void {
    if (!this.#active.has(race)) return;
    if (race.wantsTunnel) this.#queue.reroute(race);
    else this.#queue.remove(race);
    this.#advanceSoon();
  }

  /** Lets the queue move, once the change that calls for it is complete. */
  #advanceSoon(): void {
    if (this.#pass !== 'none' || this.#queue.empty) return;
    this.#pass = 'soon';
    queueMicrotask(() => {
      if (this.#pass === 'soon') this.#advance();
    });
  }

  #advance(): void {
    // A `route` that dials must not start a pass inside this one.
    this.#pass = 'later';
    const endsAt = performance.now() + SLICE_MS;
    for (let race; (race = this.#queue.next());) {
      if (performance.now() > endsAt) {
        detached(() => setImmediate(() => this.#advance()));
        return;
      }
      this.#place(race);
    }
    this.#pass = 'none';
  }

  /** Starts an open for the dial, fails it, or has it wait. */
  #place(race: Race): void {
    try {
      const choice = race.route.question
        ? race.caller.runInAsyncScope(() => race.route.choose())
        : race.route.choose();
      // The caller's `route` may have closed the pool, or aborted the dial.
      const active = this.#active.get(race);
      if (!active) return;
      const isNew = !active.candidates;
      active.candidates = choice.candidates;
      if (race.start(choice)) return;
      race.giveUpIfRefused(choice.candidates);
      if (!race.opening && !race.refusal) this.#throwIfInVain(race, choice);
      if (race.triedEnough) this.#queue.remove(race);
      else this.#queue.wait(race, choice.candidates);
      const joins = (isNew || race.refusal !== undefined) && !race.opening;
      if (joins && this.#queue.counted > this.#settings.waitingDials) this.#shed(this.#queue.surplus(race));
    } catch (error) {
      this.#fail(race, asError(error));
    }
  }

  #throwIfInVain({ request }: Race, { candidates, deadEnd: why }: Choice): void {
    const headline = (): string => `no tunnel for ${describeRequest(request)}`;
    if (why) throw deadEnd(headline(), why);
    const allFailed =
      candidates === this.#hosts.all
        ? this.#hosts.failedPermanentlyCount === candidates.length
        : candidates.every((entry) => entry.failedPermanently);
    if (allFailed && candidates.length > 0) throw noHost(headline(), candidates, this.#hosts);
  }

  #shed(race: Race): void {
    const message = `no tunnel for ${describeRequest(race.request)}, and ${this.#queue.counted - 1} dials wait already (limits.waitingDials)`;
    this.#fail(race, race.refusal ?? new TunnelError('overloaded', message, { phase: 'wait' }));
  }

  #explainLate(race: Race, ms: number): Error {
    if (race.refusal) return race.refusal;
    if (race.opening && race.host) return unansweredOpen(race.host.settings, race.request, ms);
    const target = describeRequest(race.request);
    const hosts = this.#hosts;
    const routed = this.#active.get(race)?.candidates ?? hosts.all;
    // `update` may have replaced some of them since.
    const candidates = routed === hosts.all ? routed : routed.flatMap(({ name }) => hosts.named(name) ?? []);
    const full = candidates.find((entry) => entry instanceof Supervisor && entry.tunnel && entry.slots.full);
    if (!full) return noHost(`no tunnel for ${target} within ${formatMs(ms)}`, candidates, this.#hosts);
    const message = `${full.name}: the dial to ${target} waited ${formatMs(ms)} for a socket to close (limits.socketsPerHost)`;
    return new TunnelError('timeout', message, { phase: 'wait', host: full.name });
  }

  #fail(race: Race, error: Error): void {
    const active = this.#active.get(race);
    this.#forget(race);
    active?.reject(error);
  }

  #forget(race: Race): void {
    const active = this.#active.get(race);
    if (!active) return;
    this.#active.delete(race);
    for (const host of active.hosts) {
      const races = this.#openingOn.get(host);
      if (races?.delete(race) && races.size === 0) this.#openingOn.delete(host);
    }
    this.#queue.remove(race);
    race.cancel();
  }
}
