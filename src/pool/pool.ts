import { type Address, type Endpoint, formatAddress } from '../core/address.js';
import { ignore } from '../core/callback.js';
import {
  checkArray,
  checkInteger,
  checkMs,
  checkObject,
  checkSignal,
  checkString,
  MAX_TIMER_MS,
  optional,
} from '../core/check.js';
import { detached } from '../core/context.js';
import { checkDial, type CloseOptions, type DialOptions, drainMsOf } from '../core/dialer.js';
import { asError, TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import type { CallerLimits } from '../core/time/deadline.js';
import { type OpenTunnel, openTunnel } from '../ssh/attempt/attempt.js';
import type { Channel } from '../ssh/channels/channel.js';
import { commandCalls } from '../ssh/channels/command.js';
import { TunnelSocket } from '../socket/tunnel-socket.js';
import type { Host, Remote } from '../ssh/types.js';
import { BadEntry } from './hosts/bad-entry.js';
import { StateWaiters } from './state-waiters.js';
import { keepCounters } from './counters.js';
import { Dispatcher } from './dials/dispatcher.js';
import { Events } from './events.js';
import { RemoteListener } from './remote-listener.js';
import { canStay, checkHosts } from './hosts/membership.js';
import { noHost } from './dials/no-host.js';
import { checkPoolOptions, type PoolSettings } from './options.js';
import { type Entry, HostSet } from './hosts/host-set.js';
import { customRoute, defaultRoute, pinnedRoute, type Route } from './dials/routing.js';
import { Supervisor, type SupervisorContext } from './hosts/supervisor.js';
import type { HostStatus, PoolEvents, PoolOptions, TunnelPool } from './types.js';

export class Pool implements TunnelPool {
  readonly #settings: PoolSettings;
  readonly #events = new Events();
  readonly #hosts = new HostSet();
  readonly #waiters = new StateWaiters();
  readonly #closing = new AbortController();
  readonly #dispatcher: Dispatcher;
  readonly #context: SupervisorContext;
  /** Hosts that were removed, until they have drained. */
  readonly #leaving = new Set<Supervisor>();
  /** An open pool keeps the process alive, even with no host. */
  readonly #keepProcess: NodeJS.Timeout;

  constructor(options: unknown, open: OpenTunnel) {
    const { hosts: entries, settings } = checkPoolOptions(options);
    this.#settings = settings;
    this.#dispatcher = new Dispatcher(this.#hosts, settings);
    this.#context = {
      settings,
      events: this.#events,
      openTunnel: open,
      changed: (host) => {
        this.#hosts.refresh(host);
        this.#dispatcher.hostChanged(host);
        this.#waiters.notify();
      },
      loadChanged: (host) => {
        if (this.#hosts.refreshLoad(host)) this.#dispatcher.offer(host);
      },
      isAwaited: (host) => this.#dispatcher.isAwaited(host),
      refuse: (host, error) => this.#refuse(host, error),
      readyCount: () => this.#hosts.readyCount,
    };
    this.update(entries as Host[]);
    this.#keepProcess = detached(() => setInterval(ignore, MAX_TIMER_MS));
    keepCounters(this, () => ({ races: this.#dispatcher.races, ...settings.resources.traffic }));
  }

  dial(to: Address, options?: DialOptions & { hosts?: string[] }): Promise<TunnelSocket> {
    return this.#dial(undefined, to, options);
  }

  host(name: string): Remote {
    checkString('name', name);
    const context = {
      settings: this.#settings,
      hosts: this.#hosts,
      waiters: this.#waiters,
      events: this.#events,
      closing: this.#closing.signal,
    };
    return {
      dial: (to, options) => this.#dial(name, to, options),
      ...commandCalls((limits, use) => this.#openSession(name, limits, use)),
      listen: async (at, onSocket) =>
        new RemoteListener(context, name, onSocket).start(at, this.#dialMs(name)),
    };
  }

  update(hosts: Host[]): void {
    this.#closing.signal.throwIfAborted();
    const after = new Map<string, Entry>();
    for (const [name, wanted] of checkHosts(hosts, this.#settings.defaults)) {
      const entry = this.#hosts.named(name);
      if (entry && canStay(entry, wanted)) {
        if (entry instanceof Supervisor && !(wanted instanceof BadEntry)) entry.update(wanted);
        after.set(name, entry);
      } else if (wanted instanceof BadEntry) {
        this.#events.emit('state', { host: name, from: 'connecting', to: 'closed', error: wanted.lastError });
        after.set(name, wanted);
      } else {
        after.set(name, new Supervisor(wanted, this.#context));
      }
    }
    this.#replaceHosts(after);
  }

  async ready(options?: unknown): Promise<void> {
    const given = checkObject('the options of ready', options, ['count', 'signal', 'timeoutMs']);
    const count = given.count === undefined ? 1 : checkInteger('count', given.count, 1);
    const hosts = this.#hosts;
    const failure = (when: string): TunnelError =>
      noHost(`${hosts.readyCount} of ${count} wanted hosts ready${when}`, hosts.all, hosts);
    const limits = {
      signal: optional('signal', given.signal, checkSignal),
      timeoutMs: optional('timeoutMs', given.timeoutMs, checkMs),
      defaultMs: this.#dialMs(undefined),
      late: (ms: number) => failure(` within ${formatMs(ms)}`),
    };
    await this.#waiters.until(limits, () => {
      this.#closing.signal.throwIfAborted();
      if (hosts.readyCount >= count) return true;
      // One host that is still trying may yet fail, and the error should have its cause too.
      const decided = hosts.readyCount + hosts.failedPermanentlyCount === hosts.all.length;
      if (decided && hosts.failedPermanentlyCount > 0) throw failure('');
      return undefined;
    });
  }

  status(): HostStatus[] {
    const leaving = [...this.#leaving].filter(({ state }) => state !== 'closed');
    return [...this.#hosts.all, ...leaving].map((entry) => entry.status());
  }

  async close(options?: CloseOptions): Promise<void> {
    const drainMs = drainMsOf(options, this.#settings.drainMs);
    const error = new TunnelError('closed', 'the pool was closed', { phase: 'wait' });
    this.#closing.abort(error);
    this.#dispatcher.close(error);
    this.#waiters.notify();
    const supervisors = [...this.#hosts.all.filter((entry) => entry instanceof Supervisor), ...this.#leaving];
    await Promise.all(supervisors.map((host) => host.stop(drainMs, error.message)));
    clearInterval(this.#keepProcess);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  on<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.add(name, listener, false);
    return this;
  }

  once<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.add(name, listener, true);
    return this;
  }

  off<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this {
    this.#events.remove(name, listener);
    return this;
  }

  #replaceHosts(after: Map<string, Entry>): void {
    const before = this.#hosts.all;
    this.#hosts.replace(after);
    for (const entry of before) {
      if (!(entry instanceof Supervisor) || after.get(entry.name) === entry) continue;
      this.#leaving.add(entry);
      void entry
        .stop(this.#settings.drainMs, 'it was removed from the pool')
        .then(() => this.#leaving.delete(entry));
    }
    this.#dispatcher.membershipChanged();
    this.#waiters.notify();
  }

  #refuse(host: Supervisor, error: TunnelError): void {
    const bad = new BadEntry(host.name, host.serves, error);
    // Its own last change of state carries the error.
    void host.stop(this.#settings.drainMs, bad.lastError);
    this.#replaceHosts(new Map(this.#hosts.all.map((entry) => [entry.name, entry === host ? bad : entry])));
  }

  /** On the host of this name, or on whichever the routing picks. */
  async #dial(name: string | undefined, to: unknown, options: unknown): Promise<TunnelSocket> {
    const { target, allowHalfOpen, signal, timeoutMs } = checkDial(
      to,
      options,
      ...(name === undefined ? ['hosts'] : []),
    );
    this.#closing.signal.throwIfAborted();
    const route = name === undefined ? this.#routeTo(target, options) : pinnedRoute(this.#hosts, name);
    const startedAt = performance.now();
    const report = (host: string | undefined, error?: Error): void => {
      const ms = performance.now() - startedAt;
      const details = { ...(host !== undefined && { host }), ...(error && { error }) };
      this.#events.emit('dial', { target: formatAddress(target), ms, ...details });
    };
    try {
      return await this.#dispatcher.open(
        target,
        route,
        { signal, timeoutMs, defaultMs: this.#dialMs(name) },
        (channel) => {
          report(channel.via);
          return TunnelSocket.open(channel, target, allowHalfOpen);
        },
      );
    } catch (error) {
      report(error instanceof TunnelError ? error.host : undefined, asError(error));
      throw error;
    }
  }

  async #openSession<T>(name: string, limits: CallerLimits, use: (channel: Channel) => T): Promise<T> {
    this.#closing.signal.throwIfAborted();
    const route = pinnedRoute(this.#hosts, name);
    return this.#dispatcher.open('session', route, { ...limits, defaultMs: this.#dialMs(name) }, use);
  }

  #routeTo(target: Endpoint, options: unknown): Route {
    const { route } = this.#settings;
    const names = (options as { hosts?: unknown } | undefined)?.hosts;
    const only = names === undefined ? undefined : new Set(checkArray('hosts', names, checkString));
    return route ? customRoute(this.#hosts, target, route, only) : defaultRoute(this.#hosts, target, only);
  }

  #dialMs(name: string | undefined): number {
    const entry = name === undefined ? undefined : this.#hosts.named(name);
    return (entry instanceof Supervisor ? entry.settings : this.#settings.defaults).deadlines.dialMs;
  }
}

/** Starts connecting at once, and keeps each host connected until `close`. */
export function createPool(options: PoolOptions): TunnelPool {
  return new Pool(options, openTunnel);
}
