import { onAbort } from '../core/abort.js';
import { type Endpoint, formatAddress, parseListenAddress } from '../core/address.js';
import { delayAfter } from '../core/time/backoff.js';
import { ignore, warn } from '../core/callback.js';
import { detached } from '../core/context.js';
import { afterRunTime, type Cancel } from '../core/time/clock.js';
import { boundListener, type BoundListener, drainOf } from '../core/dialer.js';
import { hostError, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import { formatMs } from '../core/text.js';
import { orAbort, sleep, waitAtMost } from '../core/time/deadline.js';
import { AcceptedSockets } from '../ssh/channels/accepted-sockets.js';
import type { Forward, OnIncoming } from '../ssh/channels/remote-forwards.js';
import { distrustOf } from '../ssh/reverify.js';
import type { SshTunnel } from '../ssh/tunnel.js';
import type { StateWaiters } from './state-waiters.js';
import { deadEnd, noHost } from './dial/no-host.js';
import type { Events } from './events.js';
import type { PoolSettings } from './options.js';
import type { HostSet } from './host/host-set.js';
import { type Pin, pinnedRoute } from './dial/picker.js';
import type { Host } from './host/host.js';

const log = logger('pool');

/** Asking costs one packet, and the address should be ours again soon after it is free. */
const MAX_RETRY_MS = 2000;

export interface ListenerContext {
  settings: PoolSettings;
  hosts: HostSet;
  waiters: StateWaiters;
  events: Events;
  closing: AbortSignal;
  /** All that have been granted and are not closed, oldest first. */
  listeners: Set<RemoteListener>;
}

interface HostTunnel {
  host: Host;
  tunnel: SshTunnel;
}

/**
 * A listener on the host of some name. It stays on its tunnel for as long as that answers, even if another has taken
 * over the dials: moving would drop clients, and sshd never frees the path of a unix socket.
 *
 * sshd may grant one path to several listeners, and serves only the last. So a grant makes the others at that address
 * let go, and only the newest of them asks again.
 */
export class RemoteListener {
  readonly #context: ListenerContext;
  readonly #pin: Pin;
  readonly #sockets: AcceptedSockets;
  readonly #life = new AbortController();
  #held: { tunnel: SshTunnel; forward: Forward; unwatch: Cancel } | undefined;
  /** What the host granted first, as text. */
  #address: string | undefined;
  /** How many of the tunnels that it has asked are closing, and may still hold the address. */
  #releasing = 0;
  /** The caller's copy of the address. Each event carries this very object, which tells whose event it is. */
  #shownAddress!: Endpoint;
  /** As the latest event had it. */
  #listening = false;
  /** Requests that have failed since it last listened. */
  #failures = 0;

  constructor(context: ListenerContext, pin: Pin, onSocket: unknown) {
    this.#context = context;
    this.#pin = pin;
    this.#sockets = new AcceptedSockets(onSocket);
  }

  /** Like a dial, the first request rides out an outage for `dialMs`, and a refusal is final. */
  async start(at: unknown, dialMs: number): Promise<BoundListener> {
    const wanted = parseListenAddress('the address', at);
    this.#shownAddress = { ...wanted };
    const { closing } = this.#context;
    closing.throwIfAborted();
    const unlink = onAbort(closing, () => this.#life.abort(closing.reason));
    onAbort(this.#life.signal, unlink);
    const cancelDeadline = afterRunTime(dialMs, () => this.#life.abort(this.#explainLate(wanted, dialMs)));
    try {
      const address = await this.#listenFirst(wanted, typeof at === 'number' ? at : wanted);
      detached(() => Promise.all([this.#renew(address), this.#watchForRecovery()])).catch(ignore);
      return boundListener({ address: this.#shownAddress, close: (options) => this.#close(options) });
    } catch (error) {
      this.#life.abort();
      throw error;
    } finally {
      cancelDeadline();
    }
  }

  async #listenFirst(shown: Endpoint, at: Endpoint | number): Promise<Endpoint> {
    const { waiters, hosts } = this.#context;
    const { signal } = this.#life;
    const headline = `no tunnel to listen at ${formatAddress(shown)}`;
    for (;;) {
      const asked = await waiters.until({ signal }, () => {
        const choice = pinnedRoute(hosts, this.#pin).choose();
        if (choice.deadEnd) throw deadEnd(headline, choice.deadEnd);
        if (choice.candidates[0]?.failedPermanently) throw noHost(headline, choice.candidates, hosts);
        return this.#tunnelToAsk();
      });
      try {
        return await this.#request(asked, at);
      } catch (error) {
        if (!signal.aborted && asked.tunnel.stopped) continue;
        if (error instanceof TunnelError) this.#report(error);
        throw error;
      }
    }
  }

  /** Asks again whenever its tunnel is lost or silent. Ends by rejecting, when the listener or the pool is closed. */
  async #renew(address: Endpoint): Promise<void> {
    const { waiters, settings } = this.#context;
    const { signal } = this.#life;
    const backoff = { ...settings.backoff, maxMs: Math.min(MAX_RETRY_MS, settings.backoff.maxMs) };
    for (;;) {
      const asked = await waiters.until({ signal }, () =>
        this.#isReachable || this.#rivals.at(-1) !== this ? undefined : this.#tunnelToAsk(),
      );
      try {
        await this.#request(asked, address);
      } catch (error) {
        signal.throwIfAborted();
        // If its own tunnel has spoken again meanwhile, the refusal only shows that the address is still ours.
        if (asked.tunnel.stopped || this.#isReachable) continue;
        // After a silent death, sshd holds the address for as long as it believes in the old connection.
        if (error instanceof TunnelError) this.#noteFailure(asked.host, error);
        await sleep(delayAfter(++this.#failures, false, backoff, Math.random()), signal);
      }
    }
  }

  /** A silent tunnel may speak again while `#renew` sleeps or waits for an answer. This ends as that does. */
  #watchForRecovery(): Promise<never> {
    return this.#context.waiters.until<never>({ signal: this.#life.signal }, () => {
      if (this.#isReachable && !this.#listening) this.#report();
      return undefined;
    });
  }

  /** Whether a tunnel that answers, or is only paused, holds the address. */
  get #isReachable(): boolean {
    const tunnel = this.#held?.tunnel;
    return tunnel !== undefined && !(tunnel.silent && tunnel.needsReplacement);
  }

  /** The listeners at its address, itself included, oldest first. */
  get #rivals(): RemoteListener[] {
    const { listeners } = this.#context;
    return [...listeners].filter((each) => each.#pin.id === this.#pin.id && each.#address === this.#address);
  }

  #noteFailure(host: Host, error: TunnelError): void {
    host.report(error);
    this.#report(error);
    // The cause lets a program that follows the `listener` event see that it has already heard of this.
    if (this.#failures === 0) warn(`${error.message}. Asking again`, { cause: error });
    else log(`${error.message}. Asking again`);
  }

  async #request({ host, tunnel }: HostTunnel, at: Endpoint | number): Promise<Endpoint> {
    const { signal } = this.#life;
    const onIncoming: OnIncoming = (accept, from) => {
      if (host.full) return;
      this.#sockets.add(() => {
        const channel = accept();
        host.carry(channel, host.takeSlot());
        return channel;
      }, from);
    };
    const distrust = distrustOf(tunnel, this.#pin.settings ?? host.settings ?? tunnel.settings);
    const objection = distrust && (await orAbort(distrust, signal));
    if (objection) throw objection;
    let forward: Forward;
    try {
      forward = await tunnel.forwards.request(at, onIncoming, signal);
      if (tunnel.stopped) throw tunnel.stopped;
    } catch (error) {
      if (tunnel.stopped) void this.#awaitRelease(tunnel);
      throw error;
    }
    if (signal.aborted) void forward.cancel();
    signal.throwIfAborted();
    const unwatch = tunnel.onStop((error) => {
      void this.#awaitRelease(tunnel);
      this.#lose(error);
    });
    void this.#letGo();
    this.#held = { tunnel, forward, unwatch };
    if (this.#address === undefined) {
      this.#address = formatAddress(forward.address);
      this.#shownAddress = { ...forward.address };
      this.#context.listeners.add(this);
    }
    for (const rival of this.#rivals) {
      if (rival === this) continue;
      const message = `another listener has taken over ${this.#address}`;
      rival.#lose(hostError(tunnel.settings, 'target-prohibited', message, { phase: 'channel' }));
    }
    this.#report();
    return forward.address;
  }

  /**
   * Each tunnel has its own sshd process, so a request on a new one could overtake the cancel on one that is closing.
   * The host's answer or its hang-up shows that the address is free. Without either, this waits as long as for a retry.
   */
  async #awaitRelease(tunnel: SshTunnel): Promise<void> {
    this.#releasing++;
    await waitAtMost(MAX_RETRY_MS, Promise.race([tunnel.forwards.answered(), tunnel.closed]));
    this.#releasing--;
    this.#context.waiters.notify();
  }

  #lose(error: TunnelError): void {
    void this.#letGo();
    if (this.#listening) this.#report(error);
    this.#context.waiters.notify();
  }

  async #letGo(): Promise<void> {
    const held = this.#held;
    this.#held = undefined;
    held?.unwatch();
    await held?.forward.cancel();
  }

  /** Without an error, it reports that the host listens. */
  #report(error?: TunnelError): void {
    if (this.#life.signal.aborted) return;
    this.#listening = !error;
    if (!error) this.#failures = 0;
    this.#context.events.emit('listener', {
      host: this.#pin.name,
      address: this.#shownAddress,
      listening: this.#listening,
      ...(error && { error }),
    });
  }

  /** Never a silent tunnel: the host might grant the address on it unheard, and then refuse it on the next. */
  #tunnelToAsk(): HostTunnel | undefined {
    if (this.#releasing > 0) return undefined;
    const host = this.#context.hosts.get(this.#pin.id);
    if (!host?.tunnel || host.tunnel.silent) return undefined;
    return { host, tunnel: host.tunnel };
  }

  #explainLate(at: Endpoint, ms: number): TunnelError {
    const { hosts } = this.#context;
    const what = `to listen at ${formatAddress(at)} within ${formatMs(ms)}`;
    const host = hosts.get(this.#pin.id);
    if (!host?.tunnel) return noHost(`no tunnel ${what}`, host ? [host] : [], hosts);
    const details = { phase: 'channel', host: this.#pin.name } as const;
    return new TunnelError('timeout', `${this.#pin.name}: no answer to the request ${what}`, details);
  }

  async #close(options: unknown): Promise<void> {
    const drain = drainOf(options, this.#context.settings.drain);
    this.#life.abort();
    await Promise.all([this.#leave(), this.#sockets.drain(drain)]);
  }

  async #leave(): Promise<void> {
    await this.#letGo();
    this.#context.listeners.delete(this);
    this.#context.waiters.notify();
  }
}
