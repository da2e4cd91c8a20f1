import { ignore } from '../core/callback.js';
import type { BoundListener, DrainLimit } from '../core/dialer.js';
import type { TunnelError } from '../core/errors.js';
import { settleAll } from '../core/time/deadline.js';
import type { OpenTunnel } from '../ssh/attempt/attempt.js';
import type { HostSettings } from '../ssh/settings.js';
import { Dispatcher } from './dial/dispatcher.js';
import type { Pin } from './dial/picker.js';
import type { Events } from './events.js';
import { HostSet } from './host/host-set.js';
import { type Demand, Host, type HostContext } from './host/host.js';
import type { BadEntry } from './host/membership.js';
import type { PoolSettings } from './options.js';
import { RemoteListener } from './remote-listener.js';
import { StateWaiters } from './state-waiters.js';
import type { HostStatus } from './types.js';

export interface GroupContext {
  settings: PoolSettings;
  events: Events;
  openTunnel: OpenTunnel;
  /** `inUse` may have changed. */
  loadChanged?(): void;
}

/**
 * Hosts and the queue of their dials. A pool is one group. An on-demand pool has one for each key, so no dial can find
 * its way to another key's host.
 */
export class HostGroup {
  readonly hosts = new HostSet();
  readonly waiters = new StateWaiters();
  readonly dispatcher: Dispatcher;
  readonly #closing = new AbortController();
  readonly #context: HostContext;
  /** Hosts that were removed, until they have drained. */
  readonly #leaving = new Set<Host>();
  readonly #listeners = new Set<RemoteListener>();

  constructor(context: GroupContext) {
    const { settings, events, openTunnel } = context;
    this.dispatcher = new Dispatcher(this.hosts, settings);
    this.#context = {
      settings,
      events,
      openTunnel,
      changed: (host) => {
        this.hosts.refresh(host);
        this.dispatcher.offer(host);
        this.waiters.notify();
        context.loadChanged?.();
      },
      loadChanged: (host) => {
        if (this.hosts.refreshLoad(host)) this.dispatcher.offer(host);
        context.loadChanged?.();
      },
      isAwaited: (host) => this.dispatcher.isAwaited(host),
      readyCount: () => this.hosts.readyCount,
      witness: () => this.hosts.nextWitness()?.tunnel,
    };
  }

  /** Aborts when it is closed. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  /** Whether a host, or one that is leaving, has a socket, a command, an open, or written bytes on their way. */
  get inUse(): boolean {
    return this.#all().some(({ load, tunnels }) => load > 0 || tunnels.delivering);
  }

  /** Starts connecting. Hand the result to `replace`. Without a demand, it is kept connected. */
  start(id: string, entry: HostSettings | BadEntry, demand?: Demand): Host {
    return new Host(id, entry, this.#context, demand);
  }

  /** From now on it has these hosts, and the others drain. */
  replace(hosts: Host[], drain: DrainLimit): void {
    const before = this.hosts.all;
    this.hosts.replace(hosts);
    for (const host of before) {
      if (this.hosts.get(host.id) === host) continue;
      this.#leaving.add(host);
      // Its last change of state tells of bytes that were lost.
      void host
        .stop(drain, 'it was removed from the pool')
        .catch(ignore)
        .then(() => this.#leaving.delete(host));
    }
    this.dispatcher.membershipChanged();
    this.waiters.notify();
  }

  listen(pin: Pin, at: unknown, onSocket: unknown, withinMs: number): Promise<BoundListener> {
    const { settings, events } = this.#context;
    const { hosts, waiters, closing } = this;
    const context = { settings, events, hosts, waiters, closing, listeners: this.#listeners };
    return new RemoteListener(context, pin, onSocket).start(at, withinMs);
  }

  /** Its hosts first, and then those that are leaving. */
  status(): HostStatus[] {
    const leaving = [...this.#leaving].filter(({ state }) => state !== 'closed');
    return [...this.hosts.all, ...leaving].map((host) => host.status());
  }

  /** Waiting calls fail with `error` at once. It rejects if written bytes are lost. A second call may shorten the drain. */
  async close(drain: DrainLimit, error: TunnelError, why = error.message): Promise<void> {
    this.#closing.abort(error);
    this.dispatcher.close(error);
    this.waiters.notify();
    await settleAll(this.#all().map((host) => host.stop(drain, why)));
  }

  #all(): Host[] {
    return [...this.hosts.all, ...this.#leaving];
  }
}
