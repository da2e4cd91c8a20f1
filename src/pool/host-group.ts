import { ignore } from '../core/callback.js';
import type { BoundListener, DrainLimit } from '../core/dialer.js';
import type { TunnelError } from '../core/errors.js';
import type { OpenTunnel } from '../ssh/attempt/attempt.js';
import type { HostSettings } from '../ssh/settings.js';
import { Dispatcher } from './dials/dispatcher.js';
import type { Events } from './events.js';
import { BadEntry } from './hosts/bad-entry.js';
import { type Entry, HostSet } from './hosts/host-set.js';
import { type Demand, Supervisor, type SupervisorContext } from './hosts/supervisor.js';
import type { PoolSettings } from './options.js';
import { RemoteListener } from './remote-listener.js';
import { StateWaiters } from './state-waiters.js';
import type { HostStatus } from './types.js';

export interface GroupContext {
  settings: PoolSettings;
  events: Events;
  openTunnel: OpenTunnel;
  /** Without it, the hosts are kept connected. */
  demand?: Demand;
  /** `hasSockets` may have changed. */
  loadChanged?(): void;
}

/**
 * Hosts that may carry each other's dials, with their supervisors and their queue. A pool is one group. An on-demand
 * pool has one for each key, so no dial can find its way to another key's host.
 */
export class HostGroup {
  readonly hosts = new HostSet();
  readonly waiters = new StateWaiters();
  readonly listeners = new Set<RemoteListener>();
  readonly dispatcher: Dispatcher;
  readonly #closing = new AbortController();
  readonly #context: SupervisorContext;
  /** Hosts that were removed, until they have drained. */
  readonly #leaving = new Set<Supervisor>();

  constructor(context: GroupContext) {
    const { settings, events, openTunnel, demand } = context;
    this.dispatcher = new Dispatcher(this.hosts, settings);
    this.#context = {
      settings,
      events,
      openTunnel,
      demand,
      changed: (host) => {
        this.hosts.refresh(host);
        this.dispatcher.hostChanged(host);
        this.waiters.notify();
      },
      loadChanged: (host) => {
        if (this.hosts.refreshLoad(host)) this.dispatcher.offer(host);
        context.loadChanged?.();
      },
      isAwaited: (host) => this.dispatcher.isAwaited(host),
      refuse: (host, error) => this.#refuse(host, error),
      readyCount: () => this.hosts.readyCount,
    };
  }

  /** Aborts when it is closed. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  /** Commands and opens count too, and so do the hosts that are leaving. */
  get hasSockets(): boolean {
    return this.#supervisors().some(({ slots }) => slots.taken > 0);
  }

  /** Starts connecting. Hand the result to `replace`. */
  supervise(settings: HostSettings): Supervisor {
    return new Supervisor(settings, this.#context);
  }

  /** From now on it has these hosts, by name. The others' sockets get `drain` to end. */
  replace(after: Map<string, Entry>, drain: DrainLimit): void {
    const before = this.hosts.all;
    this.hosts.replace(after);
    for (const entry of before) {
      if (!(entry instanceof Supervisor) || after.get(entry.name) === entry) continue;
      this.#leaving.add(entry);
      void entry
        .stop(drain, 'it was removed from the pool')
        .catch(ignore)
        .then(() => this.#leaving.delete(entry));
    }
    this.dispatcher.membershipChanged();
    this.waiters.notify();
  }

  listen(name: string, at: unknown, onSocket: unknown, withinMs: number): Promise<BoundListener> {
    const { settings, events } = this.#context;
    const { hosts, waiters, closing, listeners } = this;
    return new RemoteListener({ settings, events, hosts, waiters, closing, listeners }, name, onSocket).start(
      at,
      withinMs,
    );
  }

  /** Its hosts first, and then those that are leaving. */
  status(): HostStatus[] {
    const leaving = [...this.#leaving].filter(({ state }) => state !== 'closed');
    return [...this.hosts.all, ...leaving].map((entry) => entry.status());
  }

  /** Waiting calls fail with `error` at once. A second call may shorten the drain. */
  async close(drain: DrainLimit, error: TunnelError, why = error.message): Promise<void> {
    this.#closing.abort(error);
    this.dispatcher.close(error);
    this.waiters.notify();
    await Promise.all(this.#supervisors().map((host) => host.stop(drain, why)));
  }

  #supervisors(): Supervisor[] {
    return [...this.hosts.all.filter((entry) => entry instanceof Supervisor), ...this.#leaving];
  }

  #refuse(host: Supervisor, error: TunnelError): void {
    const { drain } = this.#context.settings;
    const bad = new BadEntry(host.name, host.serves, error);
    // Its own last change of state carries the error.
    void host.stop(drain, bad.lastError);
    this.replace(new Map(this.hosts.all.map((entry) => [entry.name, entry === host ? bad : entry])), drain);
  }
}
