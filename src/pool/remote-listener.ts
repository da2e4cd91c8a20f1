import { onAbort } from '../core/abort.js';
import { type Endpoint, formatAddress, parseListenAddress } from '../core/address.js';
import { delayAfter } from '../core/time/backoff.js';
import { ignore, warn } from '../core/callback.js';
import { afterRunTime, type Cancel } from '../core/time/clock.js';
import { drainMsOf, type Listener } from '../core/dialer.js';
import { messageOf, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import { formatMs } from '../core/text.js';
import { sleep } from '../core/time/deadline.js';
import { AcceptedSockets } from '../ssh/channels/accepted-sockets.js';
import type { Forward, OnIncoming } from '../ssh/channels/remote-forwards.js';
import type { SshTunnel } from '../ssh/tunnel.js';
import type { StateWaiters } from './state-waiters.js';
import { deadEnd, noHost } from './dials/no-host.js';
import type { Events } from './events.js';
import type { PoolSettings } from './options.js';
import type { HostSet } from './hosts/host-set.js';
import { pinnedRoute } from './dials/routing.js';
import { Supervisor } from './hosts/supervisor.js';

const log = logger('pool');

/** Asking costs one packet, and the address should be ours again soon after it is free. */
const MAX_RETRY_MS = 2000;

export interface ListenerContext {
  settings: PoolSettings;
  hosts: HostSet;
  waiters: StateWaiters;
  events: Events;
  closing: AbortSignal;
}

interface Carrier {
  host: Supervisor;
  tunnel: SshTunnel;
}

/**
 * A listener on the host of some name. It stays on its tunnel for as long as that answers, even if another has taken
 * over the dials: moving would drop clients, and sshd never frees the path of a unix socket.
 */
export class RemoteListener {
  readonly #context: ListenerContext;
  readonly #name: string;
  readonly #sockets: AcceptedSockets;
  readonly #life = new AbortController();
  #held: { tunnel: SshTunnel; forward: Forward; unwatch: Cancel } | undefined;
  /** As the latest event had it. */
  #listening = false;

  constructor(context: ListenerContext, name: string, onSocket: unknown) {
    this.#context = context;
    this.#name = name;
    this.#sockets = new AcceptedSockets(onSocket);
  }

  /** Like a dial, the first request rides out an outage for `dialMs`, and a refusal is final. */
  async start(at: unknown, dialMs: number): Promise<Listener> {
    const wanted = parseListenAddress('the address', at);
    const { closing } = this.#context;
    closing.throwIfAborted();
    const unlink = onAbort(closing, () => this.#life.abort(closing.reason));
    onAbort(this.#life.signal, unlink);
    const cancelDeadline = afterRunTime(dialMs, () => this.#life.abort(this.#explainLate(wanted, dialMs)));
    try {
      const address = await this.#listenFirst(wanted);
      this.#keep(address).catch(ignore);
      return { address, close: (options) => this.#close(options) };
    } catch (error) {
      this.#life.abort();
      throw error;
    } finally {
      cancelDeadline();
    }
  }

  async #listenFirst(at: Endpoint): Promise<Endpoint> {
    const { waiters, hosts } = this.#context;
    const { signal } = this.#life;
    const headline = `no tunnel to listen at ${formatAddress(at)}`;
    for (;;) {
      const carrier = await waiters.until({ signal }, () => {
        const choice = pinnedRoute(hosts, this.#name).choose();
        if (choice.deadEnd) throw deadEnd(headline, choice.deadEnd);
        if (choice.candidates[0]?.failedPermanently) throw noHost(headline, choice.candidates, hosts);
        return this.#carrier();
      });
      try {
        return await this.#request(carrier, at);
      } catch (error) {
        if (signal.aborted || !carrier.tunnel.stopped) throw error;
      }
    }
  }

  /** Ends by rejecting, when the listener or the pool is closed. */
  async #keep(address: Endpoint): Promise<void> {
    const { waiters, settings } = this.#context;
    const { signal } = this.#life;
    const backoff = { ...settings.backoff, maxMs: Math.min(MAX_RETRY_MS, settings.backoff.maxMs) };
    for (let failures = 0; ;) {
      const carrier = await waiters.until({ signal }, () => {
        const held = this.#held?.tunnel;
        if (!held || held.silent) return this.#carrier(held);
        // Its tunnel may have spoken again while we asked on the next.
        if (!this.#listening) this.#report(address);
        failures = 0;
        return undefined;
      });
      try {
        await this.#request(carrier, address);
      } catch (error) {
        signal.throwIfAborted();
        if (carrier.tunnel.stopped) continue;
        // After a silent death, sshd holds the address for as long as it believes in the old connection.
        if (error instanceof TunnelError) carrier.host.lastError = error;
        (++failures === 1 ? warn : log)(`${messageOf(error)}. Asking again`);
        await sleep(delayAfter(failures, false, backoff, Math.random()), signal);
      }
    }
  }

  async #request({ host, tunnel }: Carrier, at: Endpoint): Promise<Endpoint> {
    const { signal } = this.#life;
    const onIncoming: OnIncoming = (accept, from) => {
      if (host.slots.full) return;
      const channel = accept();
      host.carry(channel, host.slots.take());
      this.#sockets.add(channel, from);
    };
    const forward = await tunnel.forwards.request(at, onIncoming, signal).catch((error: unknown) => {
      if (error instanceof TunnelError && !tunnel.stopped) this.#report(at, error);
      throw error;
    });
    if (signal.aborted) void forward.cancel();
    signal.throwIfAborted();
    const unwatch = tunnel.onStop((error) => {
      this.#held = undefined;
      if (this.#listening) this.#report(forward.address, error);
      this.#context.waiters.notify();
    });
    void this.#letGo();
    this.#held = { tunnel, forward, unwatch };
    this.#report(forward.address);
    return forward.address;
  }

  async #letGo(): Promise<void> {
    const held = this.#held;
    this.#held = undefined;
    held?.unwatch();
    await held?.forward.cancel();
  }

  #report(address: Endpoint, error?: TunnelError): void {
    if (this.#life.signal.aborted) return;
    const listening = (this.#listening = !error);
    this.#context.events.emit('listener', {
      host: this.#name,
      address: { ...address },
      listening,
      ...(error && { error }),
    });
  }

  #carrier(except?: SshTunnel): Carrier | undefined {
    const host = this.#context.hosts.named(this.#name);
    if (!(host instanceof Supervisor) || !host.tunnel || host.tunnel === except) return undefined;
    return { host, tunnel: host.tunnel };
  }

  #explainLate(at: Endpoint, ms: number): TunnelError {
    const { hosts } = this.#context;
    const what = `to listen at ${formatAddress(at)} within ${formatMs(ms)}`;
    const entry = hosts.named(this.#name);
    if (!this.#carrier()) return noHost(`no tunnel ${what}`, entry ? [entry] : [], hosts);
    const details = { phase: 'channel', host: this.#name } as const;
    return new TunnelError('timeout', `${this.#name}: no answer to the request ${what}`, details);
  }

  async #close(options: unknown): Promise<void> {
    const drainMs = drainMsOf(options, this.#context.settings.drainMs);
    this.#life.abort();
    await Promise.all([this.#letGo(), this.#sockets.drain(drainMs)]);
  }
}
