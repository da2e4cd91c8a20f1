// One dial, and the opens that race for it. It starts on another tunnel when its own falls silent (ssh/silence.ts)
// or is full, and on another host when one refuses it or sits on it. The first channel to open wins.
import type { Endpoint } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { currentContext, detached } from '../../core/context.js';
import { TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { afterRunTime, type Cancel } from '../../core/time/clock.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { describeRequest, unansweredOpen } from '../../ssh/channels/pending-opens.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { SLOW_HEDGES } from '../../ssh/silence.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { Allowed } from '../hosts/free-hosts.js';
import { type Entry, isFree } from '../hosts/host-set.js';
import type { Release } from '../hosts/slots.js';
import { Supervisor } from '../hosts/supervisor.js';
import type { Outliers, Standing } from './outliers.js';
import type { Choice, Route } from './routing.js';

const log = logger('pool');

/** A slow DNS lookup on the host freezes whichever tunnel asks, so more would only freeze more. */
const OPENS_PER_HOST = 2;
/** Once this many hosts have refused a dial or sat on it, the target is to blame. */
const MAX_FAILED_HOSTS = 3;

export interface RaceContext {
  hedgeMs: number;
  outliers: Outliers;
  /** It is about to open on this host. */
  opening(race: Race, host: Supervisor): void;
  /** `wantsTunnel` may have changed, or it is time to give up. */
  changed(race: Race): void;
}

/** A dial's stake in one host. Only one of its opens can win, so they share a slot. */
interface Claim {
  release: Release;
  opens: Map<SshTunnel, Cancel>;
  startedAt: number;
  /** Another host had refused the dial before. */
  secondOpinion: boolean;
}

type Place = [Supervisor, SshTunnel];

/** A host that sits on an open may have a slow target. It is not believed if it has answered no other either. */
function seemsMute({ openRecord }: SshTunnel, { startedAt, secondOpinion }: Claim): boolean {
  return openRecord.stalledAt < startedAt || (secondOpinion && !openRecord.hasAnswered);
}

/** Another tunnel of the host, for a dial that this one failed because it is full, or perhaps because it is of no use. */
function insteadOf(failed: SshTunnel, host: Supervisor): SshTunnel | undefined {
  const other = failed.full ? host.tunnel : failed.hasForwarded ? undefined : host.tunnels?.proven;
  return other?.full === false && isFree(host) ? other : undefined;
}

export class Race {
  static #count = 0;
  /** Lower for a dial that came earlier. */
  readonly order = Race.#count++;
  readonly request: ChannelRequest;
  readonly route: Route;
  /** The AsyncLocalStorage context of whoever dialed. */
  readonly caller = currentContext();
  /** The host that it last tried. */
  host: Supervisor | undefined;
  /** Missing for a command. */
  readonly #target: Endpoint | undefined;
  readonly #context: RaceContext;
  readonly #won: (channel: Channel) => void;
  readonly #claims = new Map<Supervisor, Claim>();
  /** The hosts that refused it, and those that still sit on it. */
  readonly #failures = new Map<Supervisor, TunnelError>();
  /** The tunnel on which each host last failed the target, even if the host has been given another chance since. */
  readonly #failedOn = new Map<Supervisor, SshTunnel>();
  #refusal: TunnelError | undefined;
  #cancelGrace: Cancel | undefined;
  #graceOver = false;

  constructor(request: ChannelRequest, route: Route, context: RaceContext, won: (channel: Channel) => void) {
    this.request = request;
    this.#target = request === 'session' ? undefined : request;
    this.route = route;
    this.#context = context;
    this.#won = won;
  }

  /** The host's word on why it has no channel: the first refusal, or the limit that keeps a command waiting. */
  get refusal(): TunnelError | undefined {
    const tunnels = [...this.#claims.values()].flatMap(({ opens }) => [...opens.keys()]);
    return this.#refusal ?? tunnels.map((tunnel) => tunnel.explainWait(this.request)).find(Boolean);
  }

  get opening(): boolean {
    return this.#claims.size > 0;
  }

  /** Whether a host that still answers has one of its opens. */
  get onLiveTunnel(): boolean {
    return this.#hasLiveOpen(() => true);
  }

  /** It has no open, or only on tunnels that are silent and hosts that sit on it. */
  get wantsTunnel(): boolean {
    return !this.#hasLiveOpen((host) => !this.#failures.has(host));
  }

  get triedEnough(): boolean {
    return this.#failures.size >= MAX_FAILED_HOSTS;
  }

  /** The hosts that it does not start on again. */
  get tried(): Supervisor[] {
    return [...new Set([...this.#claims.keys(), ...this.#failures.keys()])];
  }

  /** Starts an open on the best tunnel that it has not tried. Returns false if there is none now. */
  start(choice: Choice): boolean {
    const [host, tunnel] =
      this.#againOn(this.#failures.keys()) ?? this.#pick(choice) ?? this.#againOn(this.#claims.keys()) ?? [];
    if (!host || !tunnel) return false;
    if (this.opening) log(`${describeRequest(this.request)}: no answer, so the dial races on ${host.name}`);
    this.#context.opening(this, host);
    this.host = host;
    this.#forgive(host);
    const claim = this.#claims.get(host) ?? {
      release: host.slots.take(),
      opens: new Map<SshTunnel, Cancel>(),
      startedAt: performance.now(),
      secondOpinion: this.#refusal !== undefined,
    };
    this.#claims.set(host, claim);
    this.#open(host, claim, tunnel);
    return true;
  }

  /** Throws its first refusal, unless another host or tunnel is still worth waiting for. */
  giveUpIfRefused(candidates: readonly Entry[]): void {
    if (!this.#refusal) return;
    for (const [host, tunnel] of this.#failedOn) if (tunnel.full && host.tunnels?.opener.opening) return;
    const targetDown = this.#refusal.reason === 'target-unreachable';
    if (this.#hasLiveOpen((_, claim, tunnel) => !(targetDown && seemsMute(tunnel, claim)))) return;
    const untried = candidates.filter((entry) => entry instanceof Supervisor).filter(this.#mayTry);
    const onSilentTunnel = [...this.#claims.keys()].some((host) => !this.#failures.has(host));
    // A host that is just starting, or whose tunnel has fallen silent, gets a short wait.
    const soon =
      !this.#graceOver && (onSilentTunnel || untried.some((host) => host.starting || host.tunnel?.silent));
    // One that is down is awaited only if those that refused are known to fail this target.
    const knownSick = [...this.#failures.keys()].every((host) => this.#standing(host) === 'penalized');
    if (!soon && !untried.some((host) => (knownSick ? !host.failedPermanently : host.tunnel?.usable))) {
      if (this.#target && this.triedEnough)
        this.#context.outliers.failed(this.#target, this.#failures.keys());
      throw this.#refusal;
    }
    this.#cancelGrace ??= detached(() =>
      afterRunTime(SLOW_HEDGES * this.#context.hedgeMs, () => {
        this.#cancelGrace = undefined;
        this.#graceOver = true;
        this.#context.changed(this);
      }),
    );
  }

  /** Gives up the opens that are left. A channel that still comes is closed. */
  cancel(): void {
    this.#cancelGrace?.();
    for (const host of [...this.#claims.keys()]) this.#leave(host);
  }

  #hasLiveOpen(counts: (host: Supervisor, claim: Claim, tunnel: SshTunnel) => boolean): boolean {
    for (const [host, claim] of this.#claims) {
      for (const tunnel of claim.opens.keys()) if (!tunnel.silent && counts(host, claim, tunnel)) return true;
    }
    return false;
  }

  readonly #mayTry = (host: Supervisor): boolean =>
    !this.triedEnough && !this.#claims.has(host) && !this.#failures.has(host);

  #standing(host: Supervisor): Standing {
    return this.#target ? this.#context.outliers.standingOf(this.#target, host) : 'clean';
  }

  /** Sick hosts are the least loaded, so the fewer tries are left, the more a host must have to show. */
  #pick(choice: Choice): Place | undefined {
    if (this.triedEnough) return undefined;
    const tries = this.#failures.size;
    const pick = (good: Allowed): Supervisor | undefined =>
      choice.pick((host) => this.#mayTry(host) && good(host));
    const clean: Allowed = (host) => this.#standing(host) === 'clean';
    const host =
      (tries === MAX_FAILED_HOSTS - 1 ? pick((host) => clean(host) && host.slots.taken > 0) : undefined) ??
      (tries > 0 ? pick(clean) : undefined) ??
      pick((host) => this.#standing(host) !== 'penalized') ??
      choice.pick(this.#mayTry);
    return host?.tunnel && [host, host.tunnel];
  }

  /** Another tunnel of a host that it has tried: in place of one that failed it, or of those that are silent. */
  #againOn(hosts: Iterable<Supervisor>): Place | undefined {
    for (const host of hosts) {
      const used = [...(this.#claims.get(host)?.opens.keys() ?? [])];
      const failed = this.#failures.has(host) ? this.#failedOn.get(host) : undefined;
      const stuck = used.length > 0 && used.length < OPENS_PER_HOST && used.every(({ silent }) => silent);
      const other = (failed && insteadOf(failed, host)) ?? (stuck && host.tunnel?.usable && host.tunnel);
      if (other && !used.includes(other)) return [host, other];
    }
    return undefined;
  }

  #open(host: Supervisor, claim: Claim, tunnel: SshTunnel): void {
    const answered = (result: Channel | TunnelError): void => this.#answer(host, claim, tunnel, result);
    const slow = (): void => {
      if (!this.#target) {
        this.#queueEverywhere(host, claim);
        return;
      }
      const waitedMs = performance.now() - claim.startedAt;
      this.#failures.set(host, unansweredOpen(host.settings, this.request, waitedMs));
      this.#failedOn.set(host, tunnel);
      this.#context.changed(this);
    };
    claim.opens.set(tunnel, tunnel.open(this.request, answered, slow));
  }

  /** A limit on sessions holds for each tunnel, so a command that has to wait takes the first that any of them frees. */
  #queueEverywhere(host: Supervisor, claim: Claim): void {
    for (const tunnel of host.tunnels?.all ?? []) {
      if (tunnel.usable && !tunnel.stopped && !claim.opens.has(tunnel)) this.#open(host, claim, tunnel);
    }
  }

  /** An open on another tunnel is a fresh chance for a host that sat on the last one, or had no room for it. */
  #forgive(host: Supervisor): void {
    const failure = this.#failures.get(host);
    if (!failure) return;
    this.#failures.delete(host);
    if (this.#refusal === failure)
      this.#refusal = [...this.#failures.values()].find(({ reason }) => reason !== 'timeout');
  }

  #leave(host: Supervisor): void {
    const claim = this.#claims.get(host);
    this.#claims.delete(host);
    claim?.release();
    for (const cancel of claim?.opens.values() ?? []) cancel();
  }

  #answer(host: Supervisor, claim: Claim, tunnel: SshTunnel, result: Channel | TunnelError): void {
    claim.opens.delete(tunnel);
    if (!(result instanceof TunnelError)) {
      host.carry(result, claim.release);
      claim.release = ignore;
      const failed = this.#failedOn.get(host);
      if (failed) host.tunnels?.reject(failed);
      if (this.#target) this.#context.outliers.reached(this.#target, host, this.#failures);
      this.caller.runInAsyncScope(() => this.#won(result));
      return;
    }
    if (!tunnel.stopped) {
      this.#refusal ??= result;
      this.#failures.set(host, result);
      if (this.#target) this.#failedOn.set(host, tunnel);
      this.#leave(host);
    } else if (claim.opens.size === 0) {
      // The tunnel died, which is not the host's word on this target.
      this.#failures.delete(host);
      this.#leave(host);
    }
    this.#context.changed(this);
  }
}
