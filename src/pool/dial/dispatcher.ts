import { detached } from '../../core/context.js';
import { asError, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import { afterRunTime, backgroundTimer, type Cancel } from '../../core/time/clock.js';
import { boundedWait, type CallerLimits } from '../../core/time/deadline.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { describeRequest, unansweredOpen } from '../../ssh/channels/pending-opens.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import type { HostSet } from '../host/host-set.js';
import type { Host } from '../host/host.js';
import type { PoolSettings } from '../options.js';
import { type DialContext, HedgedDial } from './hedged-dial.js';
import { deadEnd, noHost } from './no-host.js';
import { OutlierDetection } from './outlier-detection.js';
import type { Choice, Route } from './picker.js';
import { DialQueue } from './queue.js';

/** Waiting dials are routed for this long at a time, and then the event loop runs. */
const SLICE_MS = 10;
/** A sweep that is not urgent rests this many times as long as it has worked, since hosts that are down keep changing. */
const REST = 9;

/** A walk over the waiting dials that asks the caller's `route` again, since any change may change its answer. */
interface Sweep {
  /** The earliest comes last. */
  rest: HedgedDial[];
  /** Of dials that wait together and put the same question, the first answers for all: whether they stay as they are. */
  stays: Map<string, boolean>;
  urgent: boolean;
  /** Something has changed since it began, so another must follow. */
  again: 'no' | 'yes' | 'urgent';
  cancelTimer?: Cancel;
}

function isUrgent({ urgent, again }: Sweep): boolean {
  return urgent || again === 'urgent';
}

/**
 * Gives each dial a tunnel, and queues those that have to wait for one. `#place` decides each step of a dial. It runs
 * when the dial comes, and again from the queue when a host becomes free or an open fails or stalls.
 */
export class Dispatcher {
  readonly #hosts: HostSet;
  readonly #settings: PoolSettings;
  readonly #queue: DialQueue;
  readonly #dialContext: DialContext;
  readonly #dials = new Set<HedgedDial>();
  /** The timers of `waitMs`, for dials that wait for a host. */
  readonly #waits = new Map<HedgedDial, Cancel>();
  /** When the queue moves next: `soon` is at the end of this tick. `running` lasts over as many turns as it takes. */
  #pass: 'none' | 'soon' | 'running' = 'none';
  #sweep: Sweep | undefined;

  constructor(hosts: HostSet, settings: PoolSettings) {
    this.#hosts = hosts;
    this.#settings = settings;
    this.#queue = new DialQueue(hosts, settings.totals);
    this.#dialContext = { settings, outliers: new OutlierDetection(), changed: (dial) => this.#review(dial) };
  }

  /** `use` gets the channel in the instant in which it opens, before its first byte, and in the caller's context. */
  open<T>(
    request: ChannelRequest,
    route: Route,
    limits: CallerLimits & { defaultMs: number },
    use: (channel: Channel) => T,
  ): Promise<T> {
    let dial: HedgedDial;
    return boundedWait({
      signal: limits.signal,
      timeoutMs: limits.timeoutMs,
      defaultMs: limits.defaultMs,
      late: (ms) => {
        dial.expired = true;
        return this.#explainLate(dial, ms);
      },
      start: (resolve, reject) => {
        dial = new HedgedDial(request, route, this.#dialContext, (channel) => resolve(use(channel)), reject);
        // A new dial must not overtake those that wait and have just been woken.
        if (this.#pass === 'soon') this.#advance();
        this.#dials.add(dial);
        if (this.#pass === 'none') this.#place(dial);
        else this.#queue.reroute(dial);
        return () => this.#forget(dial);
      },
    });
  }

  /** Lets the waiting dials know of a host that has become free, or has changed in some other way. */
  offer(host: Host): void {
    if (this.#queue.empty) return;
    if (host.failedPermanently || host.free) this.#queue.wake(host);
    this.#advanceSoon();
    this.#requestSweep(host.free);
  }

  membershipChanged(): void {
    if (this.#queue.empty) return;
    for (const dial of this.#queue.all()) {
      if (dial.route.question === undefined || dial.tried.length > 0) this.#queue.reroute(dial);
    }
    this.#requestSweep(true);
    this.#advanceSoon();
  }

  isAwaited(host: Host): boolean {
    return this.#queue.isAwaited(host);
  }

  close(error: TunnelError): void {
    for (const dial of [...this.#dials]) this.#fail(dial, error);
  }

  /** One of its opens, or a host that it has tried, has changed. */
  #review(dial: HedgedDial): void {
    if (!this.#dials.has(dial)) return;
    if (dial.wantsAnother) this.#queue.reroute(dial);
    else this.#stopWaiting(dial);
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
    this.#pass = 'running';
    const endsAt = performance.now() + SLICE_MS;
    for (let dial; (dial = this.#queue.next());) {
      if (performance.now() > endsAt) {
        detached(() => setImmediate(() => this.#advance()));
        return;
      }
      this.#place(dial);
    }
    this.#pass = 'none';
  }

  /** It is urgent if a host has become free, or the list of hosts has changed. */
  #requestSweep(urgent: boolean): void {
    if (!this.#settings.route) return;
    const sweep = (this.#sweep ??= {
      rest: [],
      stays: new Map<string, boolean>(),
      urgent: false,
      again: 'no',
    });
    const isResting = !isUrgent(sweep);
    if (sweep.again !== 'urgent') sweep.again = urgent ? 'urgent' : 'yes';
    if (!sweep.cancelTimer || (urgent && isResting)) this.#sweepIn(sweep, 0);
  }

  #sweepIn(sweep: Sweep, ms: number): void {
    sweep.cancelTimer?.();
    sweep.cancelTimer = backgroundTimer(ms, () => this.#sweepSlice(sweep));
  }

  #sweepSlice(sweep: Sweep): void {
    const queue = this.#queue;
    const startedAt = performance.now();
    if (sweep.rest.length === 0 || (sweep.again === 'urgent' && !sweep.urgent)) {
      sweep.rest = queue.all().reverse();
      sweep.stays.clear();
      [sweep.urgent, sweep.again] = [sweep.again === 'urgent', 'no'];
    }
    // Dials that are known to have a new chance come first.
    while (this.#pass === 'none' && performance.now() - startedAt < SLICE_MS) {
      const dial = sweep.rest.pop();
      if (!dial) break;
      const group = queue.keyOf(dial);
      if (!group || dial.route.question === undefined) continue;
      const key = `${group} ${dial.route.question}`;
      if (!sweep.stays.has(key)) {
        this.#place(dial);
        sweep.stays.set(key, queue.keyOf(dial) === group);
      } else if (!sweep.stays.get(key)) this.#review(dial);
    }
    if (queue.empty || (sweep.rest.length === 0 && sweep.again === 'no')) this.#endSweep();
    else this.#sweepIn(sweep, isUrgent(sweep) ? 0 : REST * (performance.now() - startedAt));
  }

  #endSweep(): void {
    this.#sweep?.cancelTimer?.();
    this.#sweep = undefined;
  }

  /** Starts an open for the dial, fails it, or has it wait. */
  #place(dial: HedgedDial): void {
    const { route } = dial;
    try {
      const choice = route.question ? dial.caller.runInAsyncScope(() => route.choose()) : route.choose();
      // The caller's `route` may have closed the pool, or aborted the dial.
      if (!this.#dials.has(dial)) return;
      const isNew = !dial.candidates;
      dial.candidates = choice.candidates;
      if (dial.start(choice)) {
        this.#stopWaiting(dial);
        return;
      }
      dial.giveUpIfRefused(choice.candidates);
      const { openingOn, refusal } = dial;
      if (!openingOn && !refusal) this.#throwIfInVain(dial, choice);
      if (dial.triedEnough) this.#queue.remove(dial);
      else this.#queue.wait(dial, choice.candidates);
      if (dial.awaitsTarget) this.#liftWaitLimit(dial);
      else this.#limitWait(dial, choice.candidates);
      // A dial whose tunnel was lost has been admitted already, so it pushes no other out.
      const joins = (isNew || refusal !== undefined) && !openingOn;
      if (joins && this.#queue.counted > this.#settings.waitingDials) this.#shed(this.#queue.surplus(dial));
    } catch (error) {
      this.#fail(dial, asError(error));
    }
  }

  #limitWait(dial: HedgedDial, candidates: readonly Host[]): void {
    if (this.#waits.has(dial)) return;
    const own = dial.route.settings;
    const ms = own ? own.deadlines.waitMs : this.#longestWaitMs(candidates);
    if (ms === undefined) return;
    const fail = (): void => this.#fail(dial, dial.refusal ?? this.#explainWait(dial, ms));
    this.#waits.set(
      dial,
      detached(() => afterRunTime(ms, fail)),
    );
  }

  /** A dial that several hosts could take waits as long as the most patient of them allows. */
  #longestWaitMs(candidates: readonly Host[]): number | undefined {
    let longestMs = 0;
    for (const { settings } of candidates) {
      if (!settings) continue;
      if (settings.deadlines.waitMs === undefined) return undefined;
      longestMs = Math.max(longestMs, settings.deadlines.waitMs);
    }
    return longestMs || this.#settings.defaults.deadlines.waitMs;
  }

  #liftWaitLimit(dial: HedgedDial): void {
    this.#waits.get(dial)?.();
    this.#waits.delete(dial);
  }

  #stopWaiting(dial: HedgedDial): void {
    this.#queue.remove(dial);
    this.#liftWaitLimit(dial);
  }

  #throwIfInVain({ request }: HedgedDial, { candidates, deadEnd: why }: Choice): void {
    const headline = (): string => `no tunnel for ${describeRequest(request)}`;
    if (why) throw deadEnd(headline(), why);
    const allFailed =
      candidates === this.#hosts.all
        ? this.#hosts.failedPermanentlyCount === candidates.length
        : candidates.every((host) => host.failedPermanently);
    if (allFailed && candidates.length > 0) throw noHost(headline(), candidates, this.#hosts);
  }

  #shed(dial: HedgedDial): void {
    const message = `no tunnel for ${describeRequest(dial.request)}, and ${this.#queue.counted - 1} dials wait already (limits.waitingDials)`;
    this.#fail(dial, dial.refusal ?? new TunnelError('overloaded', message, { phase: 'wait' }));
  }

  #explainLate(dial: HedgedDial, ms: number): Error {
    const { refusal, openingOn, request } = dial;
    return refusal ?? (openingOn ? unansweredOpen(openingOn, request, ms) : this.#explainWait(dial, ms));
  }

  #explainWait({ request, candidates: routed }: HedgedDial, ms: number): Error {
    const target = describeRequest(request);
    const hosts = this.#hosts;
    // `update` may have replaced some of them since.
    const candidates =
      !routed || routed === hosts.all ? hosts.all : routed.flatMap(({ id }) => hosts.get(id) ?? []);
    const full = candidates.find((host) => host.full && host.tunnel);
    if (!full) return noHost(`no tunnel for ${target} within ${formatMs(ms)}`, candidates, hosts);
    const message = `${full.name}: the dial to ${target} waited ${formatMs(ms)} for a socket to close (limits.socketsPerHost)`;
    return new TunnelError('timeout', message, { phase: 'wait', host: full.name });
  }

  #fail(dial: HedgedDial, error: Error): void {
    this.#forget(dial);
    dial.reject(error);
  }

  #forget(dial: HedgedDial): void {
    if (!this.#dials.delete(dial)) return;
    this.#stopWaiting(dial);
    dial.end();
    if (this.#sweep && this.#queue.empty) this.#endSweep();
  }
}
