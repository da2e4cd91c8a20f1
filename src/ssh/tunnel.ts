import type { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import { afterRunTime, type Cancel } from '../core/time/clock.js';
import type { DrainLimit } from '../core/dialer.js';
import { hostError, restate, type TunnelError } from '../core/errors.js';
import type { HostKey } from '../core/host-key.js';
import { logger } from '../core/log.js';
import { formatMs } from '../core/text.js';
import { Channel, type ChannelContext } from './channels/channel.js';
import type { ChannelRequest, Connection, Failure, RawChannel } from './connection.js';
import { Drain } from './channels/drain.js';
import { NameLookups } from './channels/name-lookups.js';
import { RemoteForwards } from './channels/remote-forwards.js';
import { BulkMeter } from './flow/bulk-meter.js';
import { type WindowLease } from './flow/window-budget.js';
import { Liveness } from './liveness.js';
import { type Opened, PendingOpens } from './channels/pending-opens.js';
import { SessionQueue } from './channels/session-queue.js';
import { WindowNudge } from './flow/host-delay.js';
import { isOpenSshBefore10 } from './quirks.js';
import { SendScheduler } from './flow/send-scheduler.js';
import { type HostSettings, silenceLimitOf } from './settings.js';
import type { PoolResources } from './resources.js';
import { SilenceDetector } from './silence.js';
import type { Tunnel } from './types.js';
import { WindowTuner } from './flow/window-tuner.js';

const log = logger('ssh');

/** How long the first ping may go unanswered before the host is asked in another way. */
const KNOCK_MS = 5000;

type State =
  | { name: 'open' }
  /** Its host's dials go to other tunnels. It closes when the last of its opens, sockets and listeners has ended. */
  | { name: 'retired' }
  | { name: 'draining'; error: TunnelError; drain: Drain }
  | { name: 'ended'; error: TunnelError };

/** How a pool keeps an eye on a tunnel. */
export interface TunnelWatcher {
  hedgeMs: number;
  /** Whether it pings when traffic has stopped. A carrier must not, or each keepalive that it carries would set that off. */
  pingsAfterTraffic?: boolean;
  /** `silent`, `paused`, `overdue`, `needsReplacement` or `usable` may have changed. */
  changed(): void;
  /** It has answered its first dial, is `full`, or carries `bulk` traffic. The last two come again while they last. */
  needChanged(): void;
  /** A socket that carried bulk traffic has ended. */
  transferEnded(): void;
  /** A socket is about to open. Returns whether it will probably carry bulk traffic. */
  expectsTransfer(): boolean;
  /** Its distance, or `delivering`, may have changed. */
  loadChanged(): void;
}

/** What a resumable tunnel runs on: a stream to the host that outlives the connections which carry it. */
export interface Underlay {
  /** It fails when it cannot be resumed. */
  readonly stream: Duplex;
  readonly jumpKeys: readonly HostKey[];
  readonly loginNeededPerson: boolean;
  /** Why it has no carrier that answers, if it has none. */
  readonly paused: TunnelError | undefined;
  /** While it is paused: the latest time at which a carrier can still begin. */
  readonly lastChanceAt: number;
  /** Calls back when `paused` has changed. */
  watch(changed: () => void): void;
  /** Pings its carrier, and resolves once that has answered or it is `paused`. */
  test(): Promise<unknown>;
  /** Which of the host's IP addresses a carrier should try, best first. */
  choose(addresses: string[]): string[];
  /** Goes on over a new login to the host, which it closes in time. */
  resume(carrier: SshTunnel, signal: AbortSignal | undefined): Promise<void>;
  close(): Promise<void>;
}

/** How a tunnel came to be. */
export interface Origin {
  loginNeededPerson: boolean;
  hostKeys: readonly HostKey[];
  address?: string;
  underlay?: Underlay;
}

/** The life of one logged-in connection: its channels, its keepalive, and its end. */
export class SshTunnel {
  readonly settings: HostSettings;
  readonly info: Tunnel['info'];
  /** Whether somebody had to answer a prompt or touch a key, here or at a jump host. */
  readonly loginNeededPerson: boolean;
  /** The key that its host has proved, and then that of each jump host, from the last to the first. */
  readonly hostKeys: readonly HostKey[];
  /** A host may accept a login and then answer nothing, or only after PAM has held the session up for long. */
  hasAnswered = false;
  /** How many sockets and commands its loss, or its drain, has cut. */
  cutSockets = 0;
  /** Resolves at its first answer, or with false if it stops before that. */
  readonly answered: Promise<boolean>;
  /** The IP address that it has reached, if this process chose that. */
  readonly address: string | undefined;
  readonly underlay: Underlay | undefined;
  readonly liveness: Liveness;
  readonly forwards: RemoteForwards;
  /** Resolves once everything is released, with the cause if the tunnel was lost. */
  readonly closed: Promise<TunnelError | undefined>;
  readonly #connection: Connection;
  readonly #context: ChannelContext;
  readonly #silence: SilenceDetector;
  readonly #opens: PendingOpens;
  readonly #sessions: SessionQueue;
  readonly #lookups: NameLookups;
  readonly #channels = new Set<Channel>();
  /** The closed sockets whose last bytes are on their way. */
  readonly #delivering = new Set<Channel>();
  #cancelFirstAnswer: Cancel;
  #resolveAnswered!: (answered: boolean) => void;
  readonly #onStop = new Set<(error: TunnelError) => void>();
  /** `#channels` also has those that we have closed, until the host confirms it. */
  #openChannels = 0;
  #watcher: TunnelWatcher | undefined;
  /** It has fallen silent, and it is not yet known whether its carrier is to blame. */
  #testsCarrier = false;
  #resolveClosed!: (loss: TunnelError | undefined) => void;
  #state: State = { name: 'open' };
  /** When it last lost a socket, an open or a listener. */
  #usedAt = performance.now();

  constructor(
    connection: Connection,
    settings: HostSettings,
    resources: PoolResources,
    info: Tunnel['info'],
    { loginNeededPerson, hostKeys, address, underlay }: Origin,
  ) {
    this.loginNeededPerson = loginNeededPerson;
    this.hostKeys = hostKeys;
    this.address = address;
    this.underlay = underlay;
    this.#connection = connection;
    this.settings = settings;
    this.info = info;
    this.closed = new Promise((resolve) => (this.#resolveClosed = resolve));
    this.answered = new Promise((resolve) => (this.#resolveAnswered = resolve));
    const silenceMs = silenceLimitOf(settings);
    const firstAnswerMs = Math.max(settings.deadlines.dialMs, silenceMs);
    const knockMs = Math.min(KNOCK_MS, settings.keepalive.timeoutMs);
    this.#cancelFirstAnswer = afterRunTime(knockMs, () => {
      this.liveness.knock(() => this.#onAnswer());
      this.#cancelFirstAnswer = afterRunTime(firstAnswerMs - knockMs, () =>
        this.giveUp(`the host accepted the login, and then answered nothing for ${formatMs(firstAnswerMs)}`),
      );
    });
    const lookups = (this.#lookups = new NameLookups(resources.answeredNames, silenceMs));

    const liveness = (this.liveness = new Liveness(connection, {
      keepalive: settings.keepalive,
      pings: settings.pings,
      // Each of these takes a round trip at least.
      firstGuessMs: Math.min(info.phasesMs.handshake ?? 0, info.phasesMs.auth ?? 0),
      replied: () => {
        this.#onAnswer();
        this.#watcher?.loadChanged();
      },
      // A carrier's own keepalive must have its say first.
      excuseMs: () =>
        this.hasAnswered
          ? Math.max(lookups.excuseMs, underlay ? settings.keepalive.timeoutMs : 0)
          : firstAnswerMs,
      keepaliveSent: () => this.#silence.keepaliveSent(),
      dead: () => this.giveUp(`no byte for ${formatMs(silenceMs)}, and no answer to a keepalive`),
    }));
    const scheduler = new SendScheduler(connection, liveness);
    const silence = (this.#silence = new SilenceDetector(liveness, scheduler));
    const busy = (): void => this.#watcher?.needChanged();
    const hostDelays = isOpenSshBefore10(info.serverVersion) && !settings.hostNoDelay && !settings.resume;
    this.#context = {
      settings,
      resources,
      scheduler,
      nudge: hostDelays ? new WindowNudge(connection, liveness) : undefined,
      silence,
      tuner: new WindowTuner(liveness, scheduler, info.serverVersion),
      meter: new BulkMeter(liveness, { bulk: busy, transferEnded: () => this.#watcher?.transferEnded() }),
      changed: (channel) => this.#onChannelChange(channel),
      violated: (message) => this.#lose({ kind: 'protocol', message }, 'stream'),
    };
    const adopt = (raw: RawChannel, lease: WindowLease): Channel => {
      const channel = new Channel(raw, lease, this.#context);
      this.#channels.add(channel);
      this.#openChannels++;
      channel.onEnd((error) => {
        this.#openChannels--;
        if (error) this.cutSockets++;
      });
      silence.moved();
      return channel;
    };
    const idle = (): void => this.#endIfDrained();
    this.#opens = new PendingOpens({
      connection,
      settings,
      silence,
      windows: resources.windows,
      adopt: (raw, lease, request) => {
        const channel = adopt(raw, lease);
        if (request === 'session' && !this.stopped) this.#sessions.count(channel);
        return channel;
      },
      lookups,
      answered: (isFirst) => {
        this.#onAnswer();
        if (isFirst) busy();
      },
      channelCount: () => this.#channels.size,
      changed: () => {
        this.#sessions.advance();
        this.#watcher?.changed();
      },
      filled: busy,
      idle,
    });
    const { serverVersion } = info;
    this.#sessions = new SessionQueue({
      settings,
      serverVersion,
      opens: this.#opens,
      liveness,
      idle,
      changed: () => this.#watcher?.changed(),
    });
    this.forwards = new RemoteForwards({
      connection,
      settings,
      silence,
      windows: resources.windows,
      adopt,
      idle,
      onStop: (callback) => this.onStop(callback),
    });
    connection.attach({
      heard: (bytes) => {
        liveness.heard();
        silence.heard(bytes);
      },
      windowAdjusted: () => this.#onAnswer(),
      drained: () => scheduler.pump(),
      failed: (failure) => this.#lose(failure, 'stream'),
      incoming: (at, from, accept) => this.forwards.incoming(at, from, accept),
    });
    underlay?.watch(() => this.#onPauseChange());
    liveness.measure();
    if (!settings.pings) this.#onAnswer();
  }

  /** Why it takes no new work, if it does not. */
  get stopped(): TunnelError | undefined {
    return 'error' in this.#state ? this.#state.error : undefined;
  }

  get ended(): boolean {
    return this.#state.name === 'ended';
  }

  /** Why it waits for a new carrier, if it does. It is then `silent`, and needs no replacement. */
  get paused(): TunnelError | undefined {
    return this.ended ? undefined : this.underlay?.paused;
  }

  get silent(): boolean {
    return this.#silence.silent || this.paused !== undefined;
  }

  /** It is silent, and has left its ping unanswered for `keepalive.replacedMs`. */
  get overdue(): boolean {
    return !this.stopped && this.#isToBlame && this.#silence.overdue;
  }

  /** Whether sshd's lookup of a name may explain a silence. */
  get mayBeResolving(): boolean {
    return this.#lookups.excuseMs > 0;
  }

  /** Whether the last bytes of a closed socket are still on their way. */
  get delivering(): boolean {
    return this.#delivering.size > 0;
  }

  /** Whether a pool should open another in its place. */
  get needsReplacement(): boolean {
    return this.#isToBlame || this.#opens.manyAbandoned || this.#sessions.clogged;
  }

  /** Whether a pool may give it another dial. */
  get usable(): boolean {
    return !this.silent && !this.#opens.overloaded;
  }

  /** Whether the host seems to have no room for another socket on it. */
  get full(): boolean {
    return this.#opens.full;
  }

  get hasForwarded(): boolean {
    return this.#opens.hasForwarded;
  }

  get bulk(): boolean {
    return this.sockets > 0 && this.#context.meter.bulk;
  }

  /** Commands that run or wait, and opens that somebody waits for, count too. */
  get sockets(): number {
    return this.#openChannels + this.#awaited;
  }

  /** For how long it has had no socket and no listener. */
  get idleMs(): number {
    return this.#inUse ? 0 : performance.now() - this.#usedAt;
  }

  get openRecord(): PendingOpens['record'] {
    return this.#opens.record;
  }

  /** From now on it tests for silence. */
  watch(watcher: TunnelWatcher): void {
    const { intervalMs, timeoutMs, replacedMs } = this.settings.keepalive;
    const sockets = {
      anyOpen: () => this.#openChannels > 0,
      anyAwaitsReply: () => [...this.#channels].some((channel) => channel.open && channel.awaitsReply),
    };
    this.#watcher = watcher;
    this.#silence.start({
      hedgeMs: watcher.hedgeMs,
      replacedMs,
      timeoutMs,
      unconfirmedMs: intervalMs,
      isExcused: () => this.mayBeResolving,
      sockets: watcher.pingsAfterTraffic ? sockets : undefined,
      changed: () => {
        if (this.underlay && this.#isToBlame) this.#testCarrier(this.underlay);
        this.#tellIfSilent();
        watcher.changed();
      },
    });
  }

  /** Pings it, and gives whether it is alive. It must be watched. */
  test(): Promise<boolean> {
    return this.#silence.test();
  }

  /** Pings it. If no answer comes, it is found silent. */
  testPing(replied: (rttMs: number) => void): void {
    this.#silence.ping(replied);
  }

  /** Its host has gained a tunnel, so the commands that wait here have their `slow` called again. */
  offerCommandsAgain(): void {
    this.#sessions.remind();
  }

  /** Calls back in the instant in which the tunnel is lost or begins to close. Throws if it already has. */
  onStop(callback: (error: TunnelError) => void): Cancel {
    if (this.stopped) throw this.stopped;
    this.#onStop.add(callback);
    return () => this.#onStop.delete(callback);
  }

  /**
   * Throws if it can tell at once that the open must fail. `slow` says that the host lives, and sits on a dial, or that a
   * command has to wait for another to end.
   */
  open(request: ChannelRequest, opened: Opened, slow?: () => void): Cancel {
    if (this.stopped) throw this.stopped;
    if (this.#watcher?.expectsTransfer()) this.#context.meter.expect();
    return request === 'session'
      ? this.#sessions.open(opened, slow)
      : this.#opens.open(request, opened, slow);
  }

  /** The error for an open whose time is up, if it is a command that waits for its turn. */
  explainWait(request: ChannelRequest): TunnelError | undefined {
    return request === 'session' && !this.silent ? this.#sessions.explainWait() : undefined;
  }

  /** It takes no more dials, and closes with its last socket. */
  retire(): void {
    if (this.#state.name !== 'open') return;
    this.#state = { name: 'retired' };
    this.#endIfDrained();
  }

  /** Takes it for lost, since it does not answer. */
  giveUp(message: string): void {
    this.#lose({ kind: 'hangup', message }, 'keepalive');
  }

  /** Takes no new work, lets its sockets end, and fails the rest with `error`. Rejects if written bytes are lost. */
  async drain(limit: DrainLimit, error: TunnelError = this.#closedError()): Promise<void> {
    if (!this.stopped) {
      const drain = new Drain(this.#channels, this.liveness, error, () => this.#end(error));
      this.#state = { name: 'draining', error, drain };
      this.#stop(error);
    }
    const drain = this.#state.name === 'draining' ? this.#state.drain : undefined;
    drain?.limit(limit);
    await this.closed;
    if (!drain?.undelivered) return;
    const sockets = drain.undelivered === 1 ? 'a socket' : `${drain.undelivered} sockets`;
    const message = `the tunnel ended before the host had passed on all that was written to ${sockets}`;
    throw hostError(this.settings, 'lost', message, { phase: 'stream', retryable: false });
  }

  /** For a tunnel that carries nothing which anybody wants. */
  async close(): Promise<void> {
    this.#end(this.stopped ?? this.#closedError());
    await this.closed;
  }

  #closedError(): TunnelError {
    return hostError(this.settings, 'closed', 'the tunnel was closed', { phase: 'stream' });
  }

  #stop(error: TunnelError): void {
    this.#resolveAnswered(false);
    const callbacks = [...this.#onStop];
    this.#onStop.clear();
    for (const callback of callbacks) callback(error);
    const unopened = this.#awaited > 0 ? restate(error, error.message, { phase: 'channel' }) : error;
    this.#sessions.stop(unopened);
    this.#opens.failAll(unopened);
  }

  get #awaited(): number {
    return this.#opens.awaited + this.#sessions.queued;
  }

  get #inUse(): boolean {
    return this.#channels.size + this.#awaited + this.forwards.count > 0;
  }

  /** Whether it is silent, and not because of its carrier. */
  get #isToBlame(): boolean {
    return this.#silence.silent && !this.paused && !this.#testsCarrier;
  }

  #testCarrier(underlay: Underlay): void {
    this.#testsCarrier = true;
    void underlay.test().then(() => {
      this.#testsCarrier = false;
      this.#watcher?.changed();
    });
  }

  /** Its keepalive stands still through a pause. */
  #onPauseChange(): void {
    if (this.ended) return;
    if (this.paused) this.liveness.stop();
    else {
      this.liveness.restart();
      this.#silence.restart();
      // Only bytes of the tunnel's own show the underlay that the pause is over.
      if (this.stopped) this.liveness.ping(ignore);
    }
    this.#tellIfSilent();
    this.#watcher?.changed();
  }

  #tellIfSilent(): void {
    if (this.silent) for (const channel of this.#channels) channel.tell('silent');
  }

  /** The host has reacted to something that we sent. */
  #onAnswer(): void {
    if (!this.hasAnswered) {
      this.hasAnswered = true;
      this.liveness.answered();
      this.#cancelFirstAnswer();
      this.#resolveAnswered(true);
    }
    this.#silence.answered();
  }

  #onChannelChange(channel: Channel): void {
    if (channel.gone) this.#channels.delete(channel);
    const delivering = !channel.open && channel.delivering;
    if (delivering !== this.#delivering.has(channel)) {
      this.#delivering[delivering ? 'add' : 'delete'](channel);
      this.#watcher?.loadChanged();
    }
    this.#endIfDrained();
  }

  #endIfDrained(): void {
    const state = this.#state;
    this.#usedAt = performance.now();
    if (state.name === 'retired' && !this.#inUse) {
      this.#end(this.#closedError());
    } else if (state.name === 'draining') {
      state.drain.review();
    }
  }

  #lose({ kind, message, cause }: Failure, phase: 'stream' | 'keepalive'): void {
    const reason = kind === 'protocol' ? 'protocol' : 'lost';
    const error = hostError(this.settings, reason, `the tunnel was lost: ${message}`, { phase, cause });
    this.#connection.destroy();
    this.#end(error, this.stopped ? undefined : error);
  }

  #end(error: TunnelError, loss?: TunnelError): void {
    const before = this.#state;
    if (before.name === 'ended') return;
    this.#state = { name: 'ended', error };
    log(error.message);
    this.liveness.stop();
    this.#silence.stop();
    this.#cancelFirstAnswer();
    if (before.name === 'draining') before.drain.stop();
    else this.#stop(error);
    this.#sessions.stop(error);
    for (const channel of [...this.#channels]) channel.cut(error);
    void this.#connection
      .end()
      .then(() => this.underlay?.close())
      .then(() => this.#resolveClosed(loss));
  }
}
