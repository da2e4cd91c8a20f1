import { canonicalHost } from '../../core/address.js';
import { detached } from '../../core/context.js';
import { ignore } from '../../core/callback.js';
import type { DrainLimit } from '../../core/dialer.js';
import { hostError, type HostState, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import type { OpenTunnel } from '../../ssh/attempt/attempt.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { credentialsOf, type HostSettings } from '../../ssh/settings.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { PhasesMs } from '../../ssh/types.js';
import type { Events } from '../events.js';
import { probe, unhealthy } from './health-check.js';
import { ExtraAttempts } from './extra-attempts.js';
import { HostTunnels } from './host-tunnels.js';
import type { PoolSettings } from '../options.js';
import { Reconnects } from './reconnects.js';
import { Retry } from './retry.js';
import { type Release, Slots } from './slots.js';
import type { HostStatus } from '../types.js';

const log = logger('pool');

/** A first attempt that takes longer than this is not worth waiting for while other hosts are up. */
const STARTING_MS = 5000;

type State =
  | { name: 'connecting' }
  | { name: 'ready'; tunnels: HostTunnels; readyAt: number }
  | { name: 'backoff'; wait: Retry }
  | { name: 'draining' }
  | { name: 'closed' };

/** Whether anybody wants a host that connects on demand. */
export interface Demand {
  /** The host has failed, and waits to try again. */
  failed(cause: TunnelError): void;
  /** Whether it may try again. When this turns true, call the supervisor's `wake`. */
  readonly wanted: boolean;
  /** It has failed in a way that waiting does not mend, and no call has come since. */
  readonly givenUp: boolean;
}

export interface SupervisorContext {
  settings: PoolSettings;
  events: Events;
  openTunnel: OpenTunnel;
  demand: Demand | undefined;
  /** Its state or its tunnels have changed, or one of its tunnels fell silent or spoke. */
  changed(host: Supervisor): void;
  /** Its load or its distance has changed. */
  loadChanged(host: Supervisor): void;
  /** Whether a dial that has nowhere else to go waits for it. */
  isAwaited(host: Supervisor): boolean;
  readyCount(): number;
  /** Decrypting its key has shown a mistake in its entry. */
  refuse(host: Supervisor, error: TunnelError): void;
}

/** Keeps one host connected. Nothing outside it waits for what it waits for. */
export class Supervisor {
  readonly address: string;
  readonly slots: Slots;
  /** Of the attempt in progress. */
  phasesMs: PhasesMs = {};
  /** Whether that attempt waits for a private key to be decrypted. */
  decrypting = false;
  lastError: TunnelError | undefined;
  readonly #context: SupervisorContext;
  readonly #life = new AbortController();
  /** All that are not yet closed: those that take dials, and those that are retired or being probed. */
  readonly #unclosed = new Set<SshTunnel>();
  readonly #supervising: Promise<void>;
  readonly #failedAddresses = new Set<string>();
  readonly #extraAttempts: ExtraAttempts;
  readonly #reconnects = new Reconnects(this.#unclosed, (...how) => this.#drain(...how));
  #settings: HostSettings;
  /** Those of the latest attempt. */
  #triedCredentials: string | undefined;
  /** The wait before the next attempt, in backoff or beside a tunnel that needs replacing. */
  #retry: Retry | undefined;
  #state: State = { name: 'connecting' };
  #since = new Date();
  #failures = 0;
  #sockets = 0;
  /** After an eviction, only a probe that passes makes the host ready. */
  #mustPassProbe = false;
  /** The health check has decided to evict it, which takes effect a few ticks later. */
  #condemned = false;

  constructor(settings: HostSettings, context: SupervisorContext) {
    this.#settings = settings;
    this.address = canonicalHost(settings.hostname);
    this.#context = context;
    this.slots = new Slots(context.settings.socketsPerHost, () => context.loadChanged(this));
    this.#extraAttempts = new ExtraAttempts(context.settings.backoff, context.settings.tunnels.max);
    this.#supervising = detached(() =>
      this.#supervise(this.#life.signal).catch((error: unknown) => {
        if (!this.#life.signal.aborted) throw error;
      }),
    );
  }

  get settings(): HostSettings {
    return this.#settings;
  }

  get name(): string {
    return this.settings.name;
  }

  get serves(): string[] {
    return this.settings.serves;
  }

  get state(): HostState {
    return this.#state.name;
  }

  /** The tunnel for the next dial. It is silent if none is known to answer. */
  get tunnel(): SshTunnel | undefined {
    return this.tunnels?.best;
  }

  /** Set while it is ready. */
  get tunnels(): HostTunnels | undefined {
    return this.#state.name === 'ready' ? this.#state.tunnels : undefined;
  }

  get staysReady(): boolean {
    return this.#state.name === 'ready' && !this.#condemned;
  }

  /** Whether it has only just joined, and is on its first attempt. */
  get starting(): boolean {
    return this.state === 'connecting' && !this.lastError && Date.now() - this.#since.getTime() < STARTING_MS;
  }

  /** Whether waiting for it is in vain until somebody mends something. */
  get failedPermanently(): boolean {
    if (this.#state.name !== 'backoff') return false;
    return this.#context.demand?.givenUp ?? (this.lastError?.retryable === false && !this.#hasNewChance);
  }

  get #hasNewCredentials(): boolean {
    return this.#triedCredentials !== credentialsOf(this.#settings);
  }

  /** Whether its next attempt is not to be put off. */
  get #hasNewChance(): boolean {
    return this.#hasNewCredentials || this.#reconnects.pending;
  }

  get #wanted(): boolean {
    return this.#context.demand?.wanted ?? true;
  }

  status(): HostStatus {
    const { tunnel } = this;
    const state = this.#state;
    return {
      name: this.name,
      state: state.name,
      since: new Date(this.#since),
      failures: this.#failuresInARow(),
      sockets: this.#sockets,
      tunnels: this.tunnels?.all.length ?? 0,
      ...(tunnel && { rttMs: tunnel.liveness.rttMs }),
      ...(this.lastError && { lastError: this.lastError }),
      ...(state.name === 'backoff' &&
        this.#wanted && { retryAt: new Date(this.#since.getTime() + state.wait.ms) }),
    };
  }

  /** New settings apply from the next attempt. With new credentials, that is not put off. */
  update(settings: HostSettings): void {
    this.#settings = settings;
    if (this.#hasNewCredentials) this.#tryAtOnce();
  }

  /** Resolves when a new tunnel has taken over, and all older ones are closed. */
  reconnect(drain: DrainLimit): Promise<void> {
    const done = this.#reconnects.request(drain);
    this.#tryAtOnce();
    this.#context.changed(this);
    return done;
  }

  /** It connects on demand, and a call has come. */
  wake(): void {
    this.#retry?.wake();
    if (this.tunnels) this.tunnels.opener.review();
    else this.#context.changed(this);
  }

  /** A dial that has nowhere else to go has begun to wait for it. */
  hurry(): void {
    this.#retry?.hurry();
  }

  /** Counts a channel as one of its sockets, and frees the slot when that ends. */
  carry(channel: Channel, release: Release): void {
    this.#sockets++;
    channel.onEnd(() => {
      this.#sockets--;
      release();
    });
  }

  /** Ends the host for good. A second call may shorten the drain. An error as `why` shows in the `state` event. */
  async stop(drain: DrainLimit, why: string | TunnelError): Promise<void> {
    const cause = typeof why === 'string' ? undefined : why;
    const error = hostError(this.settings, 'closed', typeof why === 'string' ? why : why.withoutHostName, {
      phase: 'stream',
      cause,
    });
    this.#life.abort(error);
    this.#reconnects.failAll(error);
    const carrying = this.#state.name === 'ready' || this.#state.name === 'draining' || this.#sockets > 0;
    this.#move({ name: carrying ? 'draining' : 'closed' }, cause);
    const closeAll = (): Promise<unknown> =>
      Promise.all([...this.#unclosed].map((each) => each.drain(drain, error).catch(ignore)));
    // An attempt may succeed in the same instant, so look again once the loop has ended.
    await Promise.all([closeAll(), this.#supervising.then(closeAll)]);
    this.#move({ name: 'closed' });
  }

  #tryAtOnce(): void {
    this.#retry?.skip();
    this.#extraAttempts.forgive();
    this.tunnels?.opener.review();
  }

  /** With `why`, the tunnels count as lost for that cause. */
  async #drain(tunnels: SshTunnel[], drain: DrainLimit, why?: TunnelError): Promise<void> {
    if (!why) this.tunnels?.dismiss(tunnels);
    const message = 'reconnect has replaced the tunnel';
    const error = why ?? hostError(this.settings, 'closed', message, { phase: 'stream' });
    await Promise.all(tunnels.map((tunnel) => tunnel.drain(drain, error).catch(ignore)));
  }

  async #supervise(signal: AbortSignal): Promise<void> {
    for (;;) {
      const cause = await this.#serveUntilFailure(signal);
      signal.throwIfAborted();
      const wait = this.#planRetry(++this.#failures, cause);
      this.#move({ name: 'backoff', wait }, cause, wait.ms);
      await wait.elapsed(signal);
      signal.throwIfAborted();
      this.#move({ name: 'connecting' });
    }
  }

  async #serveUntilFailure(signal: AbortSignal): Promise<TunnelError> {
    const first = await this.#attempt(signal);
    signal.throwIfAborted();
    if (first instanceof TunnelError) return first;
    const tunnels = this.#newTunnels();
    this.#move({ name: 'ready', tunnels, readyAt: performance.now() });
    const cause = await tunnels.serve(first, signal);
    signal.throwIfAborted();
    this.#failures = this.#failuresInARow();
    if (cause.reason === 'unhealthy') {
      this.#mustPassProbe = true;
      this.#move({ name: 'draining' }, cause);
      await Promise.all(
        tunnels.all.map((tunnel) => tunnel.drain(this.#context.settings.drain, cause).catch(ignore)),
      );
    }
    return cause;
  }

  #newTunnels(): HostTunnels {
    const context = this.#context;
    return new HostTunnels({
      settings: context.settings,
      extraAttempts: this.#extraAttempts,
      attempt: (signal, extra) => this.#attempt(signal, extra),
      backOff: (failures, cause, signal) => {
        this.lastError = cause;
        return this.#planRetry(failures, cause).elapsed(signal);
      },
      serving: () => this.tunnels?.all ?? [],
      joined: (fresh) => {
        this.#unclosed.forEach((tunnel) => tunnel.loseIfOverdue());
        this.#reconnects.joined(fresh);
      },
      mustReconnect: () => this.#reconnects.pending,
      isWanted: () => this.#wanted,
      hasNewCredentials: () => this.#hasNewCredentials,
      lostOne: (error) => (this.lastError = error),
      condemn: (error, minReady) => this.#condemn(error, minReady),
      changed: () => context.changed(this),
      measured: () => context.loadChanged(this),
    });
  }

  /** Rejects only if the signal aborts. `extra` says that the host works without it. */
  async #attempt(signal: AbortSignal, extra = false): Promise<SshTunnel | TunnelError> {
    const { settings, events, openTunnel } = this.#context;
    const phasesMs = (this.phasesMs = {});
    this.#extraAttempts.started();
    // An extra attempt decrypts in its login, where a mistake fails that attempt alone.
    if (!extra) await this.#unlockKeys(signal);
    await settings.resources.pacer.start();
    this.#triedCredentials = credentialsOf(this.#settings);
    const ended = this.#reconnects.begin();
    let tunnel: SshTunnel;
    try {
      tunnel = await openTunnel(this.settings, {
        resources: settings.resources,
        signal,
        phasesMs,
        failedAddresses: this.#failedAddresses,
      });
    } catch (error) {
      if (signal.aborted || !(error instanceof TunnelError)) throw error;
      events.emit('attempt', { host: this.name, phasesMs, error });
      ended(error);
      return error;
    }
    ended(tunnel);
    this.#unclosed.add(tunnel);
    void tunnel.closed.then(() => this.#unclosed.delete(tunnel));
    events.emit('attempt', { host: this.name, phasesMs });
    if (!this.#mustPassProbe || !settings.healthCheck) return tunnel;

    const verdict = await probe(tunnel, settings.healthCheck, signal);
    this.#mustPassProbe =
      verdict.name !== 'passed' && this.#context.readyCount() >= settings.healthCheck.minReady;
    if (verdict.name === 'passed' || !this.#mustPassProbe) return tunnel;
    const error = unhealthy(tunnel, 'connected, but the probe still fails', verdict.cause);
    ended(error);
    void tunnel.close();
    return error;
  }

  /** Has no deadline, since no peer is awaited. A wrong passphrase ends the host, unless `update` has mended it. */
  async #unlockKeys(signal: AbortSignal): Promise<void> {
    for (let settings; settings !== this.#settings;) {
      settings = this.#settings;
      try {
        this.decrypting = settings.unlockKeys !== undefined;
        await settings.unlockKeys?.(signal);
      } catch (error) {
        if (!signal.aborted && error instanceof TunnelError && settings === this.#settings)
          this.#context.refuse(this, error);
        signal.throwIfAborted();
      } finally {
        this.decrypting = false;
      }
    }
  }

  #failuresInARow(): number {
    const uptimeMs = this.#state.name === 'ready' ? performance.now() - this.#state.readyAt : 0;
    return uptimeMs >= this.#context.settings.backoff.resetAfterMs ? 0 : this.#failures;
  }

  /** Returns whether it is evicted. A probe that fails everywhere says more of its target than of the hosts. */
  #condemn(error: TunnelError, minReady: number): boolean {
    this.#condemned = this.#context.readyCount() > minReady;
    if (!this.#condemned)
      this.lastError = hostError(
        this.settings,
        'unhealthy',
        'its probe fails, and healthCheck.minReady keeps it',
        { phase: 'probe', cause: error.cause },
      );
    this.#context.changed(this);
    return this.#condemned;
  }

  #planRetry(failures: number, cause: TunnelError): Retry {
    const { settings, demand } = this.#context;
    demand?.failed(cause);
    const retry = (this.#retry = new Retry(failures, cause, settings.backoff, demand));
    if (this.#hasNewChance) retry.skip();
    if (this.#context.isAwaited(this)) retry.hurry();
    return retry;
  }

  /** Every change of state goes through here. */
  #move(state: State, error?: TunnelError, retryInMs?: number): void {
    const [from, to] = [this.#state.name, state.name];
    if (from === 'closed') return;
    this.#state = state;
    this.#condemned = false;
    if (error) this.lastError = error;
    if (from !== to) {
      this.#since = new Date();
      log(`${this.settings.label}: ${from} -> ${to}${retryInMs ? `, retry in ${retryInMs} ms` : ''}`);
      const details = { ...(error && { error }), ...(retryInMs !== undefined && { retryInMs }) };
      this.#context.events.emit('state', { host: this.name, from, to, ...details });
    }
    this.#context.changed(this);
  }
}
