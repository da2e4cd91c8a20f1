import { canonicalHost } from '../../core/address.js';
import { ignore, warn } from '../../core/callback.js';
import { detached } from '../../core/context.js';
import { type DrainLimit, ENDLESS_DRAIN } from '../../core/dialer.js';
import {
  hostError,
  type HostState,
  messageOf,
  type NamedHost,
  restate,
  TunnelError,
} from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { backgroundTimer, type Cancel } from '../../core/time/clock.js';
import { orAbort, settleAll } from '../../core/time/deadline.js';
import { openCarrier, openResumable } from '../../resume/resumption.js';
import type { AttemptOptions, OpenTunnel } from '../../ssh/attempt/attempt.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { distrustOf, hasSamePolicies } from '../../ssh/reverify.js';
import { credentialsOf, type HostSettings } from '../../ssh/settings.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { PhasesMs } from '../../ssh/types.js';
import type { Events } from '../events.js';
import type { HealthCheck, PoolSettings } from '../options.js';
import type { HostStatus } from '../types.js';
import {
  type AttemptReason,
  isEssential,
  lastChanceOf,
  needOf,
  type Plan,
  planAttempt,
  yieldsTo,
} from './connect-policy.js';
import { probe, unhealthy, watchHealth } from './health-check.js';
import { History } from './history.js';
import type { BadEntry } from './membership.js';
import { TunnelSet } from './tunnel-set.js';

const log = logger('pool');

/** A first attempt that takes longer than this is not worth waiting for while other hosts are up. */
const STARTING_MS = 5000;

/** Callers see both `evicted` and `stopping` as `draining`. */
type State = 'connecting' | 'ready' | 'backoff' | 'evicted' | 'stopping' | 'closed';

/** The states that each may be entered from. */
const ENTERED_FROM: Record<State, State[]> = {
  connecting: ['backoff'],
  ready: ['connecting'],
  backoff: ['connecting', 'ready', 'evicted'],
  evicted: ['ready'],
  stopping: ['connecting', 'ready', 'backoff', 'evicted'],
  closed: ['connecting', 'backoff', 'stopping'],
};

export type Release = () => void;

/** A call of `reconnect`. */
interface Reconnect {
  /** Without one, the older tunnels are retired, and stay whatever fails the login. */
  drain: DrainLimit | undefined;
  resolve(drained: Promise<void>): void;
  reject(error: TunnelError): void;
}

interface Attempt {
  reason: AttemptReason;
  cancel: AbortController;
  phasesMs: PhasesMs;
  decrypting: boolean;
  /** The calls that it settles. One that comes after it has read its settings waits for the next attempt. */
  reconnects: Reconnect[];
  ended?: Promise<void>;
}

/** Whether anybody wants a host that connects on demand. */
export interface Demand {
  /** An attempt has failed, or the host has lost its last tunnel. */
  failed(cause: TunnelError): void;
  /** Whether it may try again. When this turns true, call the host's `update`. */
  readonly wanted: boolean;
  /** It has failed in a way that waiting does not mend, and no call has come since. */
  readonly givenUp: boolean;
}

export interface HostContext {
  settings: PoolSettings;
  events: Events;
  openTunnel: OpenTunnel;
  /** Its state or its tunnels have changed, or one of its tunnels fell silent or spoke. */
  changed(host: Host): void;
  /** Its load or its distance has changed. */
  loadChanged(host: Host): void;
  /** Whether a dial that has nowhere else to go waits for it. */
  isAwaited(host: Host): boolean;
  readyCount(): number;
  /** A tunnel of its group that seems to work. On demand, no tenant's sockets depend on another's host. */
  witness(): SshTunnel | undefined;
}

/**
 * Keeps one host connected, in the background, so that a stuck host never blocks another. Whatever happens to it ends in
 * `#review`, which asks `planAttempt` what to do next. docs/architecture.md draws its states.
 *
 * - It is `ready` exactly while `tunnels` has a member.
 * - It has one attempt at most, which only `#review` starts. A `first` runs in `connecting`, a `carrier` in any state but
 *   `closed`, and the others in `ready`.
 * - A change of state cancels the attempt, and a cancelled attempt changes nothing.
 * - Only `#move` changes its state, as `ENTERED_FROM` allows, and nothing outside it writes `lastError`.
 */
export class Host implements NamedHost {
  /** Its key in the group. Two logins of one tenant have the same name. */
  readonly id: string;
  readonly name: string;
  readonly label: string;
  readonly address: string;
  /** In canonical form. */
  readonly hostname: string;
  readonly tunnels: TunnelSet;
  readonly #context: HostContext;
  readonly #demand: Demand | undefined;
  readonly #history: History;
  readonly #watchers = new Set<() => void>();
  readonly #failedAddresses = new Set<string>();
  #entry: HostSettings | BadEntry;
  #state: State = 'connecting';
  #since = Date.now();
  #lastError: TunnelError | undefined;
  /** Sockets, commands, and dials that have an open here. */
  #load = 0;
  #sockets = 0;
  #carrierTurn = 0;
  #resumes = 0;

  #attempt: Attempt | undefined;
  #cancelTimer: Cancel | undefined;
  /** Those that no attempt has taken on yet. */
  #reconnects: Reconnect[] = [];
  #tried: HostSettings | undefined;

  /** Set while it is `ready`, if the pool has a health check. */
  #probing: AbortController | undefined;
  /** After an eviction, only a probe that passes makes the host ready. */
  #mustPassProbe = false;

  /** A bad entry makes a host that is closed from the start, so that its error can be seen. */
  constructor(id: string, entry: HostSettings | BadEntry, context: HostContext, demand?: Demand) {
    this.id = id;
    this.name = entry.name;
    this.#entry = entry;
    this.#context = context;
    this.#demand = demand;
    this.#history = new History(context.settings.backoff);
    [this.label, this.address, this.hostname] =
      'error' in entry ? [entry.name, '', ''] : [entry.label, entry.address, canonicalHost(entry.hostname)];
    this.tunnels = new TunnelSet(context.settings, {
      changed: () => this.#changed(),
      needChanged: () => this.#review(),
      loadChanged: () => context.loadChanged(this),
      witness: () => context.witness(),
      pauseChanged: (tunnel) => this.#onPauseChange(tunnel),
      lost: (tunnel, error, livedMs) => this.#onLost(tunnel, error, livedMs),
    });
    if ('error' in entry) this.#refuse(entry.error);
    else this.#review();
  }

  get entry(): HostSettings | BadEntry {
    return this.#entry;
  }

  /** Missing for a bad entry. */
  get settings(): HostSettings | undefined {
    return 'error' in this.#entry ? undefined : this.#entry;
  }

  /** The settings of its latest attempt. */
  get tried(): HostSettings | undefined {
    return this.#tried;
  }

  get state(): HostState {
    return this.#state === 'evicted' || this.#state === 'stopping' ? 'draining' : this.#state;
  }

  get stopped(): boolean {
    return this.#state === 'stopping' || this.#state === 'closed';
  }

  get lastError(): TunnelError | undefined {
    return this.#lastError;
  }

  /** The attempt under way. */
  get attempt(): Readonly<Pick<Attempt, 'phasesMs' | 'decrypting'>> | undefined {
    return this.#attempt;
  }

  /** The tunnel for the next dial. It is silent if none is known to answer. */
  get tunnel(): SshTunnel | undefined {
    return this.tunnels.best;
  }

  get load(): number {
    return this.#load;
  }

  get full(): boolean {
    return this.#load >= this.#context.settings.socketsPerHost;
  }

  /** Whether it can take one more dial now. */
  get free(): boolean {
    return !this.full && this.tunnel?.usable === true;
  }

  /** Whether it has only just joined, and is on its first attempt. */
  get starting(): boolean {
    return this.#state === 'connecting' && !this.#lastError && Date.now() - this.#since < STARTING_MS;
  }

  /** Whether waiting for it is in vain until somebody mends something. */
  get failedPermanently(): boolean {
    if (this.#state !== 'backoff') return this.stopped;
    if (this.#demand) return this.#demand.givenUp;
    return this.#history.failures?.cause?.retryable === false && !this.#isCorrected && !this.#mustReconnect;
  }

  status(): HostStatus {
    const { name, state, tunnel, lastError } = this;
    const retryInMs = state === 'backoff' ? this.#retryInMs() : undefined;
    return {
      name,
      state,
      since: new Date(this.#since),
      failures: this.#history.failuresInARow,
      sockets: this.#sockets,
      tunnels: this.tunnels.count,
      paused: this.tunnels.paused.length,
      resumes: this.#resumes,
      ...(tunnel && { rttMs: tunnel.liveness.rttMs }),
      ...(lastError && { lastError }),
      ...(retryInMs !== undefined && { retryAt: new Date(this.#since + retryInMs) }),
    };
  }

  /** Calls back whenever its state or its tunnels change. */
  watch(changed: () => void): Cancel {
    this.#watchers.add(changed);
    return () => this.#watchers.delete(changed);
  }

  /** Take one only if it is not `full`, and release it once. */
  takeSlot(): Release {
    this.#load++;
    this.#context.loadChanged(this);
    return this.#releaseSlot;
  }

  /** Counts a channel as one of its sockets, and frees the slot when that ends. */
  carry(channel: Channel, release: Release): void {
    this.#sockets++;
    channel.onEnd(() => {
      this.#sockets--;
      release();
    });
  }

  /** For trouble that a dial or a listener has had with it. While it is down, `lastError` keeps the cause of that. */
  report(error: TunnelError): void {
    if (this.#state === 'ready') this.#lastError = error;
  }

  /** A dial that has nowhere else to go has begun to wait for it. */
  capDelay(): void {
    const { failures } = this.#history;
    if (!failures || failures.awaited) return;
    failures.awaited = true;
    // Not inside the dispatcher's pass, which a change of state would disturb.
    queueMicrotask(() => this.#changed());
  }

  /** A check has logged in with its settings, so the next attempt need not wait. If that fails, the streak goes on. */
  skipDelay(): void {
    const { failures } = this.#history;
    if (!failures?.cause) return;
    failures.mended = true;
    this.#changed();
  }

  /** This tunnel failed a target that another then reached. If it has never reached any, the host does not serve its login. */
  dropUseless(tunnel: SshTunnel): void {
    const { members } = this.tunnels;
    if (!members.includes(tunnel) || members.length === 1 || tunnel.hasForwarded || tunnel.full) return;
    this.#history.extraFailed();
    this.tunnels.retire(tunnel);
    this.#changed();
  }

  /** New settings apply from the next attempt, and new credentials end a backoff. A new host-key policy applies at once. */
  update(settings: HostSettings): void {
    this.#entry = settings;
    for (const tunnel of this.tunnels.unclosed) this.#dropIfDistrusted(tunnel);
    if (this.#state === 'backoff') this.#changed();
    else this.#review();
  }

  /** Resolves when a new tunnel has taken over and, with a `drain`, all older ones are closed. */
  reconnect(drain?: DrainLimit): Promise<void> {
    return new Promise((resolve, reject) => {
      if (this.stopped) throw this.#lastError ?? hostError(this, 'closed', 'it was closed');
      this.#reconnects.push({ drain, resolve, reject });
      this.#changed();
    });
  }

  /** Ends the host for good, and rejects if written bytes are lost. A second call may shorten the drain. */
  async stop(drain: DrainLimit, why: string): Promise<void> {
    const error = hostError(this, 'closed', why, { phase: 'stream' });
    this.#rejectReconnects(error);
    this.#move(this.#state === 'evicted' || this.tunnels.unclosed.length > 0 ? 'stopping' : 'closed');
    const drained = this.tunnels.unclosed.map((tunnel) => tunnel.drain(drain, error));
    this.#changed();
    const loss = await settleAll(drained).then(undefined, (thrown: unknown) => thrown as TunnelError);
    // A tunnel that drains may have had a carrier on its way.
    this.#attempt?.cancel.abort();
    await this.#attempt?.ended;
    this.#move('closed', loss ?? undefined);
    this.#changed();
    if (loss) throw loss;
  }

  readonly #releaseSlot = (): void => {
    this.#load--;
    this.#context.loadChanged(this);
  };

  get #lastChances(): number[] {
    return this.tunnels.paused.map(({ underlay }) => underlay?.lastChanceAt ?? Infinity);
  }

  get #mustReconnect(): boolean {
    return this.#reconnects.length > 0;
  }

  /** Whether `update` has brought a credential, or a policy in place of one that refused the host, that it has not tried. */
  get #isCorrected(): boolean {
    const [now, tried] = [this.settings, this.#tried];
    if (!now || !tried || now === tried || this.#demand) return false;
    const wasDistrusted = this.#history.failures?.cause?.hostKey !== undefined;
    return credentialsOf(now) !== credentialsOf(tried) || (wasDistrusted && !hasSamePolicies(now, tried));
  }

  #plan(): Plan | undefined {
    const demand = this.#demand;
    return planAttempt(
      {
        past: this.#history,
        tunnels: this.tunnels.members,
        paused: this.#lastChances,
        draining: this.state === 'draining',
        mustReconnect: this.#mustReconnect,
        corrected: this.#isCorrected,
        demand: demand && (demand.wanted ? 'wanted' : 'unwanted'),
      },
      { backoff: this.#context.settings.backoff, tunnels: this.tunnels.limits },
    );
  }

  /** From its latest failure. Missing if nobody wants it. */
  #retryInMs(): number | undefined {
    const plan = this.#plan();
    return plan && Math.max(0, Math.round(plan.at - (this.#history.failures?.at ?? 0)));
  }

  /** Reviews the host, and then tells the dials that have tried it, and its group. */
  #changed(): void {
    this.#review();
    for (const watcher of this.#watchers) watcher();
    this.#context.changed(this);
  }

  /** Starts an attempt if one is due, and otherwise waits until one is. */
  #review(): void {
    this.#cancelTimer?.();
    if (this.#state === 'closed') return;
    const { members } = this.tunnels;
    this.#history.record(members);
    if (this.#history.answersNothing(members) && this.#lastError?.reason !== 'timeout') {
      const message =
        'it accepts our login, and then answers nothing. Does something hold its new sessions up?';
      this.#lastError = hostError(this, 'timeout', message, { phase: 'keepalive' });
    }
    const plan = this.#plan();
    const running = this.#attempt;
    if (running && plan && yieldsTo(running.reason, plan.reason)) running.cancel.abort();
    if (running?.reason === 'carrier') this.#makeWayForLastChance(running);
    if (running || !plan) return;
    const waitMs = plan.at - performance.now();
    if (waitMs > 0) {
      this.#cancelTimer = backgroundTimer(waitMs, () => this.#changed());
      return;
    }
    if (plan.reason === 'first') this.#move('connecting');
    else log(`${this.label}: connecting again, for: ${plan.reason}`);
    const cancel = new AbortController();
    const attempt: Attempt = { reason: plan.reason, cancel, phasesMs: {}, decrypting: false, reconnects: [] };
    this.#attempt = attempt;
    this.#history.started();
    attempt.ended = detached(() => this.#run(attempt));
    if (plan.reason === 'carrier') this.#makeWayForLastChance(attempt);
  }

  /** A carrier that began in an outage may hang though the host is back. If it has heard nothing, it yields to the last try. */
  #makeWayForLastChance({ cancel, phasesMs }: Attempt): void {
    const waitMs = lastChanceOf(this.#lastChances, this.#history) - performance.now();
    if (waitMs === Infinity) return;
    this.#cancelTimer = backgroundTimer(waitMs, () => {
      if (phasesMs.version === undefined) cancel.abort();
    });
  }

  async #run(attempt: Attempt): Promise<void> {
    const { signal } = attempt.cancel;
    const outcome = await (attempt.reason === 'carrier' ? this.#resume(attempt) : this.#open(attempt)).catch(
      (error: unknown) => {
        if (error instanceof TunnelError) return error;
        if (!signal.aborted) throw error;
        return undefined;
      },
    );
    const tunnel = outcome instanceof TunnelError ? undefined : outcome;
    const error = outcome instanceof TunnelError ? outcome : tunnel?.stopped;
    this.#attempt = undefined;
    let joined = false;
    if (signal.aborted) this.#reconnects.unshift(...attempt.reconnects);
    else if (error) this.#onFailed(attempt, error);
    else if (tunnel) joined = this.#onOpened(attempt, tunnel);
    else this.#onResumed();
    this.#changed();
    if (tunnel && !joined) await this.tunnels.discard(tunnel);
  }

  /** Gives a tunnel that is fit to join, unless it has stopped or the attempt was cancelled meanwhile. */
  async #open(attempt: Attempt): Promise<SshTunnel | undefined> {
    const { settings: pool, openTunnel } = this.#context;
    const { reason } = attempt;
    const { signal } = attempt.cancel;
    await this.#prepare(attempt);
    signal.throwIfAborted();
    const { settings } = this;
    if (!settings) return undefined;
    attempt.reconnects = this.#reconnects.splice(0);
    const tunnel = await this.#logIn(attempt, settings, (options) =>
      openResumable(openTunnel, settings, options, pool.hedgeMs),
    );
    try {
      // An extra tunnel joins only once it has answered. The host has others to serve with meanwhile.
      if (!isEssential(reason)) await orAbort(tunnel.answered, signal);
      if (this.#mustPassProbe && pool.healthCheck) await this.#passProbe(tunnel, pool.healthCheck, signal);
      return tunnel;
    } catch (error) {
      await tunnel.close();
      throw error;
    }
  }

  /** Gives a paused tunnel a new carrier. */
  async #resume(attempt: Attempt): Promise<undefined> {
    await this.#prepare(attempt);
    // They take turns, so that a keeper which fails holds up no other.
    const all = this.tunnels.paused;
    const paused = all[this.#carrierTurn++ % all.length];
    // On demand, the latest call may have brought a policy that is not that of this tunnel's callers.
    const settings = this.#demand ? paused?.settings : this.settings;
    const underlay = paused?.underlay;
    if (!underlay || !settings) return;
    await this.#logIn(attempt, settings, async (options) => {
      const choose = (addresses: string[]): string[] => underlay.choose(addresses);
      await underlay.resume(
        await openCarrier(this.#context.openTunnel, settings, { ...options, choose }),
        options.signal,
      );
    });
  }

  async #logIn<T>(
    { phasesMs, cancel }: Attempt,
    settings: HostSettings,
    open: (options: AttemptOptions) => Promise<T>,
  ): Promise<T> {
    const { settings: pool, events } = this.#context;
    const { signal } = cancel;
    signal.throwIfAborted();
    this.#tried = settings;
    try {
      const result = await open({
        resources: pool.resources,
        signal,
        phasesMs,
        failedAddresses: this.#failedAddresses,
      });
      this.#history.loggedIn();
      events.emit('attempt', { host: this.name, phasesMs });
      return result;
    } catch (error) {
      if (!signal.aborted && error instanceof TunnelError)
        events.emit('attempt', { host: this.name, phasesMs, error });
      throw error;
    }
  }

  /** Decrypts its keys, with no deadline since no peer is awaited, and waits for its turn. A wrong passphrase ends the host. */
  async #prepare(attempt: Attempt): Promise<void> {
    const { signal } = attempt.cancel;
    for (let settings; (settings = this.settings) && !signal.aborted;) {
      // A host that works without this attempt decrypts in the login, where a mistake fails that attempt alone.
      const unlock = isEssential(attempt.reason) ? settings.unlockKeys : undefined;
      attempt.decrypting = unlock !== undefined;
      const mistake = await unlock?.(signal).then(ignore, (error: unknown) => error);
      attempt.decrypting = false;
      // Thousands of hosts may learn of one mistake together, so they too take turns.
      await this.#context.settings.resources.pacer.start();
      if ('error' in this.#entry || credentialsOf(this.#entry) !== credentialsOf(settings)) continue;
      if (mistake instanceof TunnelError && !attempt.cancel.signal.aborted) this.#refuse(mistake);
      return;
    }
  }

  async #passProbe(tunnel: SshTunnel, check: HealthCheck, signal: AbortSignal): Promise<void> {
    const verdict = await probe(tunnel, check, signal);
    if (verdict.name !== 'passed' && this.#context.readyCount() >= check.minReady)
      throw unhealthy(tunnel, 'connected, but the probe still fails', verdict.cause);
    this.#mustPassProbe = false;
  }

  /** Returns whether the tunnel has joined. */
  #onOpened({ reason, reconnects }: Attempt, tunnel: SshTunnel): boolean {
    const { tunnels } = this;
    // That a tunnel had to be replaced counts against the host, or one that keeps falling silent would never back off.
    if (reason === 'replacement') this.#noteFailure(undefined);
    if (isEssential(reason)) this.#history.outageEnded();
    const hasRoom = reason === 'load' && tunnels.count < tunnels.limits.max;
    if (reconnects.length === 0 && !hasRoom && !needOf(tunnels.members, tunnels.limits)) return false;

    const old = tunnels.unclosed;
    tunnels.add(tunnel);
    this.#announce(tunnel);
    this.#move('ready');
    if (reconnects.length > 0) tunnels.dismiss(old);
    for (const call of reconnects) {
      const error = hostError(this, 'closed', 'reconnect has replaced the tunnel', { phase: 'stream' });
      if (!call.drain) for (const each of old) each.retire();
      call.resolve(call.drain ? this.#drain(old, call.drain, error) : Promise.resolve());
    }
    this.#dropIfDistrusted(tunnel);
    return true;
  }

  #announce(tunnel: SshTunnel): void {
    const { events } = this.#context;
    events.emit('tunnel', { host: this.name, open: true, sockets: 0 });
    void tunnel.closed.then(() => {
      const { stopped: error, cutSockets: sockets } = tunnel;
      const isOrderly = error?.reason === 'closed' && sockets === 0;
      events.emit('tunnel', { host: this.name, open: false, ...(!isOrderly && { error }), sockets });
    });
  }

  /** A round of carriers, one for each tunnel, counts as one failure. So a host that keeps losing them backs off. */
  #onResumed(): void {
    const { paused, unclosed } = this.tunnels;
    if (paused.length === 0 || ++this.#history.carriers >= unclosed.length) this.#noteFailure(undefined);
  }

  #onFailed({ reason, reconnects }: Attempt, error: TunnelError): void {
    if (reason === 'first') this.#backOff(error);
    else if (isEssential(reason)) this.#noteFailure(error);
    else if (reason !== 'reconnect') this.#history.extraFailed();
    for (const call of reconnects) {
      // A failed login leaves the host its old tunnels. A host that is no longer trusted must not keep them.
      if (call.drain && error.reason.startsWith('host-key-'))
        void this.#drain(this.tunnels.unclosed, call.drain, error);
      call.reject(error);
    }
  }

  #onLost(tunnel: SshTunnel, error: TunnelError, livedMs: number): void {
    const { members } = this.tunnels;
    // A host that allows one connection may drop it while a further one logs in.
    const addsOne = this.#attempt !== undefined && !isEssential(this.#attempt.reason);
    if (addsOne || members.some((each) => !each.needsReplacement)) this.#history.extraFailed(livedMs);
    this.#lastError = error;
    this.#history.unresponsive ||= !tunnel.hasAnswered && error.phase === 'keepalive';
    if (members.length === 0) this.#backOff(error);
    this.#changed();
  }

  #onPauseChange({ paused: error }: SshTunnel): void {
    if (error) this.report(error);
    else this.#resumes++;
    log(error ? `paused: ${error.message}` : `${this.label}: resumed`);
    this.#context.events.emit('pause', {
      host: this.name,
      paused: error !== undefined,
      ...(error && { error }),
    });
  }

  /** On demand, each call has its own policy, and judges for itself. */
  #dropIfDistrusted(tunnel: SshTunnel): void {
    const { settings } = this;
    if (this.#demand || !settings) return;
    void distrustOf(tunnel, settings)?.then((error) => {
      if (!error || tunnel.stopped || settings !== this.settings) return;
      // A policy that could not answer has refused nothing, so the open sockets may run to their end.
      void this.#drain([tunnel], error.retryable ? ENDLESS_DRAIN : this.#context.settings.drain, error);
    });
  }

  /** A probe that fails everywhere says more of its target than of the hosts, so `minReady` of them stay. */
  #evict(error: TunnelError, minReady: number): void {
    if (this.#context.readyCount() <= minReady) {
      const message = 'its probe fails, and healthCheck.minReady keeps it';
      this.report(hostError(this, 'unhealthy', message, { phase: 'probe', cause: error.cause }));
      return;
    }
    if (!this.#move('evicted', error)) return;
    this.#mustPassProbe = true;
    void this.#drain(this.tunnels.unclosed, this.#context.settings.drain, error).then(() => {
      if (this.#state === 'evicted') this.#backOff(error);
      this.#changed();
    });
    this.#changed();
  }

  /** Its entry has a mistake that no attempt can mend. */
  #refuse(mistake: TunnelError): void {
    const error = restate(mistake, `${this.name}: ${mistake.message}`, {
      host: this.name,
      cause: mistake.cause,
    });
    this.#rejectReconnects(error);
    if (this.tunnels.unclosed.length === 0) this.#move('closed', error);
    else if (this.#move('stopping', error))
      this.stop(this.#context.settings.drain, mistake.message).catch(ignore);
  }

  #backOff(cause: TunnelError): void {
    this.#history.record([]);
    this.#noteFailure(cause);
    this.#move('backoff', cause);
  }

  #noteFailure(cause: TunnelError | undefined): void {
    this.#history.failed(cause, this.#context.isAwaited(this));
    if (!cause) return;
    this.#lastError = cause;
    this.#demand?.failed(cause);
  }

  #rejectReconnects(error: TunnelError): void {
    for (const call of [...(this.#attempt?.reconnects.splice(0) ?? []), ...this.#reconnects.splice(0)])
      call.reject(error);
  }

  /** Written bytes that are lost fail no call. `lastError` tells, unless that has to say why the host is down. */
  async #drain(tunnels: SshTunnel[], limit: DrainLimit, error: TunnelError): Promise<void> {
    await settleAll(tunnels.map((tunnel) => tunnel.drain(limit, error))).catch((loss: unknown) => {
      if (this.#state === 'ready') this.report(loss as TunnelError);
      else warn(messageOf(loss));
    });
  }

  /** Returns false, and does nothing, if the state cannot be entered from the present one. */
  #move(state: State, error?: TunnelError): boolean {
    if (!ENTERED_FROM[state].includes(this.#state)) return false;
    const from = this.state;
    this.#state = state;
    this.#attempt?.cancel.abort();
    this.#probing?.abort();
    this.#probing = undefined;
    if (state === 'ready') this.#startProbing();
    else this.tunnels.dismiss(this.tunnels.members);
    if (error) this.#lastError = error;

    const to = this.state;
    if (from === to) return true;
    this.#since = Date.now();
    const retryInMs = to === 'backoff' ? this.#retryInMs() : undefined;
    log(`${this.label}: ${from} -> ${to}${retryInMs ? `, retry in ${retryInMs} ms` : ''}`);
    const details = { ...(error && { error }), ...(retryInMs !== undefined && { retryInMs }) };
    this.#context.events.emit('state', { host: this.name, from, to, ...details });
    return true;
  }

  #startProbing(): void {
    const { healthCheck } = this.#context.settings;
    if (!healthCheck) return;
    const { signal } = (this.#probing = new AbortController());
    const failed = (error: TunnelError): void => this.#evict(error, healthCheck.minReady);
    detached(() => watchHealth(this, healthCheck, signal, failed)).catch(ignore);
  }
}
