import type { Endpoint } from '../../core/address.js';
import { currentContext, detached } from '../../core/context.js';
import { TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { afterRunTime, type Cancel } from '../../core/time/clock.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { describeRequest, unansweredOpen } from '../../ssh/channels/pending-opens.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { openIfTrusted } from '../../ssh/reverify.js';
import { SLOW_HEDGES } from '../../ssh/silence.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { Host, Release } from '../host/host.js';
import type { PoolSettings } from '../options.js';
import {
  afterRefusal,
  type EjectionState,
  preferencesAfter,
  type RefusalFacts,
  triedEnough,
  type TryFacts,
  wantsAnother,
} from './hedge-policy.js';
import type { OutlierDetection } from './outlier-detection.js';
import type { Choice, Route } from './picker.js';

const log = logger('pool');

/** A slow DNS lookup on the host freezes whichever tunnel asks, so more would only freeze more. */
const OPENS_PER_HOST = 2;

export interface DialContext {
  settings: PoolSettings;
  outliers: OutlierDetection;
  /** `wantsAnother` may have changed, or it is time to give up. */
  changed(dial: HedgedDial): void;
}

/** The dial's record of one host. */
interface Try {
  host: Host;
  unwatch: Cancel;
  opens: Map<SshTunnel, Cancel>;
  /** Set while it has an open. Only one can win, so they share one of the host's slots, which passes to the channel. */
  held?: { release?: Release; since: number; afterRefusal: boolean };
  /** The host has refused it, or sits on it. An open on another of its tunnels is a fresh chance, and clears this. */
  failure?: { kind: 'stalled' | 'refused'; error: TunnelError };
  /** The tunnel on which the host last failed the target. */
  failedOn?: SshTunnel;
}

function factsOf({ opens, failure }: Try): TryFacts {
  const open =
    opens.size === 0 ? 'none' : [...opens.keys()].every(({ silent }) => silent) ? 'silent' : 'live';
  return { open, failure: failure?.kind ?? 'none' };
}

/** A host whose tunnel fell silent on a name, and which then had another for it, is up and slow to resolve that name. */
function seemsToResolve({ opens }: Try): boolean {
  const frozen = [...opens.keys()].filter(({ mayBeResolving }) => mayBeResolving);
  return frozen.length >= OPENS_PER_HOST && frozen.some(({ hasAnswered }) => hasAnswered);
}

function prospectOf(host: Host): RefusalFacts['untried'][number] {
  if (host.tunnel?.usable) return 'busy';
  if (host.starting || host.tunnel?.silent) return 'soon';
  return host.failedPermanently ? 'hopeless' : 'down';
}

/** The host's tunnel to try next, if the one that failed the dial is full, or has never reached any target. */
function insteadOfFailed({ host, failure, failedOn, opens }: Try): SshTunnel | undefined {
  if (!failure || !failedOn || !host.free) return undefined;
  const other = failedOn.full ? host.tunnel : failedOn.hasForwarded ? undefined : host.tunnels.proven;
  return other?.full === false && !opens.has(other) ? other : undefined;
}

/** The host's tunnel to try next, if all those with an open of the dial are silent. */
function insteadOfSilent(record: Try): SshTunnel | undefined {
  const { tunnel } = record.host;
  const isStuck = record.opens.size < OPENS_PER_HOST && factsOf(record).open === 'silent';
  return isStuck && tunnel?.usable ? tunnel : undefined;
}

/**
 * One dial, and the opens that race for it. It starts on another tunnel when its own falls silent or is full, and on
 * another host when one refuses it or sits on it. The first channel to open wins.
 */
export class HedgedDial {
  static #count = 0;
  /** Lower for a dial that came earlier. */
  readonly order = HedgedDial.#count++;
  readonly request: ChannelRequest;
  readonly route: Route;
  /** Fails the caller's wait, which in turn calls `end`. */
  readonly reject: (error: Error) => void;
  /** The AsyncLocalStorage context of whoever dialed. */
  readonly caller = currentContext();
  /** As of its last routing. */
  candidates: readonly Host[] | undefined;
  /** Its deadline has passed. */
  expired = false;
  /** Missing for a command. */
  readonly #target: Endpoint | undefined;
  readonly #context: DialContext;
  readonly #resolve: (channel: Channel) => void;
  /** In the order in which it first tried them. It tries only a few. */
  readonly #tries: Try[] = [];
  #cancelGrace: Cancel | undefined;
  #graceOver = false;

  constructor(
    request: ChannelRequest,
    route: Route,
    context: DialContext,
    resolve: (channel: Channel) => void,
    reject: (error: Error) => void,
  ) {
    this.request = request;
    this.#target = request === 'session' ? undefined : request;
    this.route = route;
    this.#context = context;
    this.#resolve = resolve;
    this.reject = reject;
  }

  /** The host's word on why it has no channel: the first refusal, or the limit that keeps a command waiting. */
  get refusal(): TunnelError | undefined {
    const tunnels = this.#tries.flatMap(({ opens }) => [...opens.keys()]);
    return this.#firstRefusal ?? tunnels.map((tunnel) => tunnel.explainWait(this.request)).find(Boolean);
  }

  /** The last host on which it has an open. */
  get openingOn(): Host | undefined {
    return this.#tries.findLast(({ held }) => held)?.host;
  }

  /** Whether a host that still answers has one of its opens. */
  get onLiveTunnel(): boolean {
    return this.#tries.some((record) => factsOf(record).open === 'live');
  }

  /** Whether it waits for its target, and not for a host. */
  get awaitsTarget(): boolean {
    return this.onLiveTunnel || this.#tries.some(seemsToResolve);
  }

  get wantsAnother(): boolean {
    return wantsAnother(this.#tries.map(factsOf));
  }

  get triedEnough(): boolean {
    return triedEnough(this.#failed.length);
  }

  /** The hosts that it does not pick again. */
  get tried(): Host[] {
    return this.#tries.filter(({ held, failure }) => held ?? failure).map(({ host }) => host);
  }

  /** Starts an open on the best tunnel that it has not tried. Returns false if there is none now. */
  start(choice: Choice): boolean {
    const [host, tunnel] =
      this.#onTriedHost(insteadOfFailed) ??
      this.#onNewHost(choice) ??
      this.#onTriedHost(insteadOfSilent) ??
      [];
    if (!host || !tunnel) return false;
    if (this.openingOn) {
      log(`${describeRequest(this.request)}: no answer, so the dial races on ${host.name}`);
      this.#context.settings.totals.races++;
    }
    let record = this.#tries.find((each) => each.host === host);
    if (!record) {
      record = { host, unwatch: host.watch(() => this.#context.changed(this)), opens: new Map() };
      this.#tries.push(record);
    }
    record.failure = undefined;
    record.held ??= {
      release: host.takeSlot(),
      since: performance.now(),
      afterRefusal: this.#firstRefusal !== undefined,
    };
    this.#open(record, tunnel);
    return true;
  }

  /** Throws its first refusal, unless another host or tunnel is still worth waiting for. */
  giveUpIfRefused(candidates: readonly Host[]): void {
    const refusal = this.#firstRefusal;
    if (!refusal) return;
    const { tried } = this;
    const step = afterRefusal({
      tries: this.#tries.map((record) => ({
        ...factsOf(record),
        knownSick: !!this.#target && this.#context.outliers.isKnownSick(this.#target, record.host),
        unresponsive: [...record.opens.keys()].every((tunnel) => isUnresponsive(tunnel, record)),
        makingRoom: record.failedOn?.full === true && record.host.attempt !== undefined,
      })),
      untried: this.triedEnough ? [] : candidates.filter((host) => !tried.includes(host)).map(prospectOf),
      targetDown: refusal.reason === 'target-unreachable',
      graceOver: this.#graceOver,
    });
    if (step === 'wait') return;
    if (step === 'give-up') {
      if (this.triedEnough) for (const { host } of this.#failed) this.#suspect(host);
      throw refusal;
    }
    this.#cancelGrace ??= detached(() =>
      afterRunTime(SLOW_HEDGES * this.#context.settings.hedgeMs, () => {
        this.#cancelGrace = undefined;
        this.#graceOver = true;
        this.#context.changed(this);
      }),
    );
  }

  /** Gives up the opens that are left. A channel that still comes is closed. */
  end(): void {
    const { outliers, settings } = this.#context;
    this.#cancelGrace?.();
    for (const record of this.#tries) {
      const { held, host } = record;
      record.unwatch();
      if (!held) continue;
      const timedOut =
        factsOf(record).open === 'live' &&
        (this.expired || performance.now() - held.since >= settings.hedgeMs);
      if (timedOut && this.#target) outliers.timedOut(this.#target, host);
      this.#leave(record);
    }
  }

  get #failed(): Try[] {
    return this.#tries.filter(({ failure }) => failure);
  }

  get #firstRefusal(): TunnelError | undefined {
    return this.#tries.find(({ failure }) => failure?.kind === 'refused')?.failure?.error;
  }

  #ejectionOf(host: Host): EjectionState {
    return this.#target ? this.#context.outliers.stateOf(this.#target, host) : 'clean';
  }

  #suspect(host: Host): void {
    if (this.#target) this.#context.outliers.suspect(this.#target, host);
  }

  #onNewHost(choice: Choice): [Host, SshTunnel] | undefined {
    const { tried } = this;
    for (const prefers of preferencesAfter(this.#failed.length)) {
      const host = choice.pick((each) => !tried.includes(each) && prefers(this.#ejectionOf(each), each.load));
      if (!host?.tunnel) continue;
      if (this.#target && this.#ejectionOf(host) === 'timed-out')
        this.#context.outliers.startOver(this.#target);
      return [host, host.tunnel];
    }
    return undefined;
  }

  #onTriedHost(otherTunnel: (record: Try) => SshTunnel | undefined): [Host, SshTunnel] | undefined {
    for (const record of this.#tries) {
      const tunnel = otherTunnel(record);
      if (tunnel) return [record.host, tunnel];
    }
    return undefined;
  }

  #open(record: Try, tunnel: SshTunnel): void {
    const settings = this.route.settings ?? record.host.settings ?? tunnel.settings;
    const answered = (result: Channel | TunnelError): void => {
      record.opens.delete(tunnel);
      if (result instanceof TunnelError) this.#onFailed(record, tunnel, result);
      else this.#onOpened(record, result);
    };
    const slow = (): void => this.#onSlow(record, tunnel);
    record.opens.set(tunnel, openIfTrusted(tunnel, settings, this.request, answered, slow));
  }

  #onSlow(record: Try, tunnel: SshTunnel): void {
    const { host, held, opens } = record;
    if (!this.#target) {
      // A limit on sessions holds for each tunnel, so a command that has to wait takes the first that any of them frees.
      for (const other of host.tunnels.members)
        if (other.usable && !opens.has(other)) this.#open(record, other);
      return;
    }
    const waitedMs = performance.now() - (held?.since ?? 0);
    record.failure = { kind: 'stalled', error: unansweredOpen(host, this.request, waitedMs) };
    record.failedOn = tunnel;
    this.#suspect(host);
    this.#context.changed(this);
  }

  #onFailed(record: Try, tunnel: SshTunnel, error: TunnelError): void {
    if (!tunnel.stopped) {
      record.failure = { kind: 'refused', error };
      if (this.#target) record.failedOn = tunnel;
      this.#leave(record);
    } else if (record.opens.size === 0) {
      // The tunnel died, which is not the host's word on this target.
      record.failure = undefined;
      this.#leave(record);
    }
    this.#context.changed(this);
  }

  #onOpened(record: Try, channel: Channel): void {
    const { host, held, failedOn } = record;
    if (held?.release) {
      host.carry(channel, held.release);
      held.release = undefined;
    }
    for (const each of this.#tries) this.#leave(each);
    if (failedOn) host.dropUseless(failedOn);
    if (this.#target) {
      const failures = this.#tries.flatMap(({ host: other, failure }): [Host, TunnelError][] =>
        failure && other !== host ? [[other, failure.error]] : [],
      );
      this.#context.outliers.reached(this.#target, host, failures);
    }
    this.caller.runInAsyncScope(() => this.#resolve(channel));
  }

  /** Gives up its opens on this host, and their slot. */
  #leave(record: Try): void {
    const { held, opens } = record;
    if (!held) return;
    record.held = undefined;
    record.opens = new Map();
    held.release?.();
    for (const cancel of opens.values()) cancel();
  }
}

/** Whether the tunnel has answered no other open either. If so, the wait says nothing of this dial's target. */
function isUnresponsive({ openRecord, silent }: SshTunnel, { held }: Try): boolean {
  return (
    silent || openRecord.stalledAt < (held?.since ?? 0) || (!!held?.afterRefusal && !openRecord.hasAnswered)
  );
}
