import type { Cancel } from '../core/time/clock.js';
import type { DrainLimit } from '../core/dialer.js';
import { hostError, restate, type TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import { formatMs } from '../core/text.js';
import { Channel, type ChannelContext } from './channels/channel.js';
import type { ChannelRequest, Connection, Failure, RawChannel } from './connection.js';
import { Drain } from './channels/drain.js';
import { RemoteForwards } from './channels/remote-forwards.js';
import { BulkMeter } from './flow/bulk-meter.js';
import { type WindowLease } from './flow/window-budget.js';
import { Liveness } from './liveness.js';
import { type Opened, PendingOpens } from './channels/pending-opens.js';
import { SessionQueue } from './channels/session-queue.js';
import { WindowNudge } from './flow/host-delay.js';
import { isOpenSshBefore10 } from './quirks.js';
import { SendScheduler } from './flow/send-scheduler.js';
import type { HostSettings } from './settings.js';
import type { PoolResources } from './resources.js';
import { SilenceDetector } from './silence.js';
import type { Tunnel } from './types.js';
import { WindowTuner } from './flow/window-tuner.js';

const log = logger('ssh');

type State =
  | { name: 'open' }
  /** Its host's dials go to other tunnels. It closes when the last of its opens, sockets and listeners has ended. */
  | { name: 'retired' }
  | { name: 'draining'; error: TunnelError; drain: Drain }
  | { name: 'ended'; error: TunnelError };

/** How a pool keeps an eye on a tunnel. */
export interface TunnelWatcher {
  hedgeMs: number;
  /** `silent`, `needsReplacement` or `usable` may have changed. */
  changed(): void;
  /** It is `full`, or carries `bulk` traffic. This is called again while that lasts. */
  busy(): void;
  /** A socket that carried bulk traffic has ended. */
  transferEnded(): void;
  /** A socket is about to open. Returns whether it will probably carry bulk traffic. */
  expectsTransfer(): boolean;
  /** Its distance may have changed. */
  measured(): void;
  /** The tunnels that take its host's dials now. */
  serving(): SshTunnel[];
}

/** The life of one logged-in connection: its channels, its keepalive, and its end. */
export class SshTunnel {
  readonly settings: HostSettings;
  readonly info: Tunnel['info'];
  /** Whether somebody had to answer a prompt or touch a key, here or at a jump host. */
  readonly loginNeededPerson: boolean;
  readonly liveness: Liveness;
  readonly forwards: RemoteForwards;
  /** Resolves once everything is released, with the cause if the tunnel was lost. */
  readonly closed: Promise<TunnelError | undefined>;
  readonly #connection: Connection;
  readonly #context: ChannelContext;
  readonly #silence: SilenceDetector;
  readonly #opens: PendingOpens;
  readonly #sessions: SessionQueue;
  readonly #channels = new Set<Channel>();
  readonly #onStop = new Set<(error: TunnelError) => void>();
  /** `#channels` also has those that we have closed, until the host confirms it. */
  #openChannels = 0;
  #watcher: TunnelWatcher | undefined;
  #resolveClosed!: (loss: TunnelError | undefined) => void;
  #state: State = { name: 'open' };
  /** When it last lost a socket, an open or a listener. */
  #usedAt = performance.now();

  constructor(
    connection: Connection,
    settings: HostSettings,
    resources: PoolResources,
    info: Tunnel['info'],
    loginNeededPerson = false,
  ) {
    this.loginNeededPerson = loginNeededPerson;
    this.#connection = connection;
    this.settings = settings;
    this.info = info;
    this.closed = new Promise((resolve) => (this.#resolveClosed = resolve));

    const liveness = (this.liveness = new Liveness(connection, {
      keepalive: settings.keepalive,
      // Each of these takes a round trip at least.
      firstGuessMs: Math.min(info.phasesMs.handshake ?? 0, info.phasesMs.auth ?? 0),
      replied: () => {
        silence.answered();
        this.#watcher?.measured();
      },
      dead: () => {
        const time = formatMs(settings.keepalive.intervalMs + settings.keepalive.timeoutMs);
        this.#lose(
          { kind: 'hangup', message: `no byte for ${time}, and no answer to a keepalive` },
          'keepalive',
        );
      },
    }));
    const scheduler = new SendScheduler(connection, liveness);
    const silence = (this.#silence = new SilenceDetector(liveness, scheduler));
    const busy = (): void => this.#watcher?.busy();
    const hostDelays = isOpenSshBefore10(info.serverVersion) && !settings.hostNoDelay;
    this.#context = {
      settings,
      resources,
      scheduler,
      nudge: hostDelays ? new WindowNudge(connection, liveness) : undefined,
      silence,
      tuner: new WindowTuner(liveness, scheduler, info.serverVersion),
      meter: new BulkMeter(liveness, { bulk: busy, transferEnded: () => this.#watcher?.transferEnded() }),
      changed: (channel) => {
        if (channel.gone) this.#channels.delete(channel);
        this.#endIfDrained();
      },
      violated: (message) => this.#lose({ kind: 'protocol', message }, 'stream'),
    };
    const adopt = (raw: RawChannel, lease: WindowLease): Channel => {
      const channel = new Channel(raw, lease, this.#context);
      this.#channels.add(channel);
      this.#openChannels++;
      channel.onEnd(() => this.#openChannels--);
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
      channelCount: () => this.#channels.size,
      changed: () => {
        this.#sessions.advance();
        this.#watcher?.changed();
      },
      filled: busy,
      idle,
    });
    const { serverVersion } = info;
    this.#sessions = new SessionQueue({ settings, serverVersion, opens: this.#opens, liveness, idle });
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
      acknowledged: () => silence.answered(),
      drained: () => scheduler.pump(),
      failed: (failure) => this.#lose(failure, 'stream'),
      incoming: (at, from, accept) => this.forwards.incoming(at, from, accept),
    });
    liveness.measure();
  }

  /** Why it takes no new work, if it does not. */
  get stopped(): TunnelError | undefined {
    return 'error' in this.#state ? this.#state.error : undefined;
  }

  get silent(): boolean {
    return this.#silence.silent;
  }

  /** Whether a pool should open another in its place. */
  get needsReplacement(): boolean {
    return this.silent || this.#opens.manyAbandoned;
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

  /** From now on it tests for silence, and commands that wait on its host's other tunnels may take it. */
  watch(watcher: TunnelWatcher): void {
    const { intervalMs, timeoutMs, replacedMs = timeoutMs } = this.settings.keepalive;
    this.#watcher = watcher;
    this.#silence.start({
      hedgeMs: watcher.hedgeMs,
      replacedMs,
      timeoutMs,
      unconfirmedMs: intervalMs,
      changed: () => {
        watcher.changed();
        if (!this.#overdue) return;
        const promptMs = Math.max(replacedMs, watcher.hedgeMs);
        for (const other of watcher.serving()) if (other !== this) this.#loseIfAnswered(other, promptMs);
      },
    });
    for (const other of watcher.serving()) other.#sessions.remind();
  }

  /** Pings it, and gives whether it is alive. It must be watched. */
  test(): Promise<boolean> {
    return this.#silence.test();
  }

  /** Calls back in the instant in which the tunnel is lost or begins to close. Throws if it already has. */
  onStop(callback: (error: TunnelError) => void): Cancel {
    if (this.stopped) throw this.stopped;
    this.#onStop.add(callback);
    return () => this.#onStop.delete(callback);
  }

  /**
   * Throws if it can tell at once that the open must fail. `slow` says that the host lives, and sits on a dial, or that a
   * command has to wait for another to end. For a command it is called again whenever the host gains a tunnel.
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

  /** Call it when another tunnel to the same host has just answered. If this one is overdue, it is the one that is gone. */
  loseIfOverdue(): void {
    if (!this.#overdue) return;
    const message =
      'it left a ping unanswered, while a fresh tunnel to the host works (keepalive.replacedMs)';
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
    this.#watcher = undefined;
    this.#silence.stop();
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

  get #overdue(): boolean {
    return !this.stopped && this.silent && this.#silence.overdue;
  }

  /** That another tunnel worked once is no proof now, and nor is a late answer: the whole link may have been down. */
  #loseIfAnswered(other: SshTunnel, promptMs: number): void {
    // If that one is silent too, it has to be found so and replaced.
    other.#silence.ping((rttMs) => {
      if (rttMs <= promptMs) this.loseIfOverdue();
      else if (this.#overdue) this.#loseIfAnswered(other, promptMs);
    });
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
    if (before.name === 'draining') before.drain.stop();
    else this.#stop(error);
    for (const channel of [...this.#channels]) channel.cut(error);
    void this.#connection.end().then(() => this.#resolveClosed(loss));
  }
}
