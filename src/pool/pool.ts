import { EventEmitter } from 'node:events';
import { type Address, type Endpoint } from '../core/address.js';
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
import {
  checkDial,
  type CloseOptions,
  type DialOptions,
  type DrainLimit,
  drainOf,
  ENDLESS_DRAIN,
} from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import type { CallerLimits } from '../core/time/deadline.js';
import { type OpenTunnel, openTunnel } from '../ssh/attempt/attempt.js';
import type { Channel } from '../ssh/channels/channel.js';
import { commandCalls } from '../ssh/commands/calls.js';
import type { TunnelSocket } from '../socket/tunnel-socket.js';
import type { Host as HostEntry, Remote } from '../ssh/types.js';
import { dialWith } from './dial/dial.js';
import { HostGroup } from './host-group.js';
import { keepCounters } from './counters.js';
import { Events } from './events.js';
import { checkHosts, identityOfEntry } from './host/membership.js';
import { deadEnd, noHost } from './dial/no-host.js';
import { checkPoolOptions, type PoolSettings } from './options.js';
import type { HostSet } from './host/host-set.js';
import { customRoute, defaultRoute, pinnedRoute, type Route } from './dial/picker.js';
import type { HostStatus, PoolOptions, TunnelPool } from './types.js';

export class Pool extends EventEmitter implements TunnelPool {
  readonly #settings: PoolSettings;
  readonly #events: Events;
  readonly #group: HostGroup;
  readonly #hosts: HostSet;
  /** An open pool keeps the process alive, even with no host. */
  readonly #keepProcess: NodeJS.Timeout;

  constructor(options: unknown, open: OpenTunnel) {
    const { hosts, settings } = checkPoolOptions(options);
    super();
    const events = new Events(this);
    this.#settings = settings;
    this.#events = events;
    this.#group = new HostGroup({ settings, events, openTunnel: open });
    this.#hosts = this.#group.hosts;
    this.update(hosts as HostEntry[]);
    this.#keepProcess = detached(() => setInterval(ignore, MAX_TIMER_MS));
    keepCounters(this, settings);
  }

  dial(to: Address, options?: DialOptions & { hosts?: string[] }): Promise<TunnelSocket> {
    return this.#dial(undefined, to, options);
  }

  host(name: string): Remote {
    checkString('name', name);
    return {
      dial: (to, options) => this.#dial(name, to, options),
      ...commandCalls((limits, use) => this.#openSession(name, limits, use)),
      listen: async (at, onSocket) =>
        this.#group.listen({ id: name, name }, at, onSocket, this.#dialMs(name)),
    };
  }

  update(entries: HostEntry[]): void {
    this.#update(entries, this.#settings.drain);
  }

  updateWithoutCut(entries: HostEntry[]): void {
    this.#update(entries, ENDLESS_DRAIN);
  }

  async reconnectWithoutCut(name: string): Promise<void> {
    await this.#hosts.get(name)?.reconnect();
  }

  #update(entries: HostEntry[], drain: DrainLimit): void {
    this.#group.closing.throwIfAborted();
    const hosts = [...checkHosts(entries, this.#settings.defaults)].map(([name, entry]) => {
      const host = this.#hosts.get(name);
      if (!host || identityOfEntry(host.entry) !== identityOfEntry(entry))
        return this.#group.start(name, entry);
      if ('error' in entry) return host;
      // A wrong passphrase has closed it, and this may be the right one.
      if (host.stopped) return this.#group.start(name, entry);
      host.update(entry);
      return host;
    });
    this.#group.replace(hosts, drain);
  }

  async reconnect(name: string, options?: CloseOptions): Promise<void> {
    checkString('name', name);
    const drain = drainOf(options, this.#settings.drain);
    this.#group.closing.throwIfAborted();
    const host = this.#hosts.get(name);
    if (!host) throw deadEnd('nothing to reconnect', `the pool has no host named "${name}"`);
    await host.reconnect(drain);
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
    await this.#group.waiters.until(limits, () => {
      this.#group.closing.throwIfAborted();
      if (hosts.readyCount >= count) return true;
      // One host that is still trying may yet fail, and the error should have its cause too.
      const decided = hosts.readyCount + hosts.failedPermanentlyCount === hosts.all.length;
      if (decided && hosts.failedPermanentlyCount > 0) throw failure('');
      return undefined;
    });
  }

  status(): HostStatus[] {
    return this.#group.status();
  }

  async close(options?: CloseOptions): Promise<void> {
    const drain = drainOf(options, this.#settings.drain);
    const error = new TunnelError('closed', 'the pool was closed', { phase: 'wait' });
    await this.#group.close(drain, error).finally(() => clearInterval(this.#keepProcess));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** On the host of this name, or on whichever the routing picks. */
  async #dial(name: string | undefined, to: unknown, options: unknown): Promise<TunnelSocket> {
    const dial = checkDial(to, options, ...(name === undefined ? ['hosts'] : []));
    const { target, signal, timeoutMs } = dial;
    this.#group.closing.throwIfAborted();
    const route =
      name === undefined ? this.#routeTo(target, options) : pinnedRoute(this.#hosts, { id: name, name });
    const limits = { signal, timeoutMs, defaultMs: this.#dialMs(name) };
    // Returning the promise itself would take two more microtasks to settle.
    return await dialWith(this.#events, dial, (use) =>
      this.#group.dispatcher.open(target, route, limits, use),
    );
  }

  async #openSession<T>(name: string, limits: CallerLimits, use: (channel: Channel) => T): Promise<T> {
    this.#group.closing.throwIfAborted();
    const route = pinnedRoute(this.#hosts, { id: name, name });
    return this.#group.dispatcher.open('session', route, { ...limits, defaultMs: this.#dialMs(name) }, use);
  }

  #routeTo(target: Endpoint, options: unknown): Route {
    const { route } = this.#settings;
    const names = (options as { hosts?: unknown } | undefined)?.hosts;
    const only = names === undefined ? undefined : new Set(checkArray('hosts', names, checkString));
    return route ? customRoute(this.#hosts, target, route, only) : defaultRoute(this.#hosts, target, only);
  }

  #dialMs(name: string | undefined): number {
    const host = name === undefined ? undefined : this.#hosts.get(name);
    return (host?.settings ?? this.#settings.defaults).deadlines.dialMs;
  }
}

/** Starts connecting at once, and keeps each host connected until `close`. */
export function createPool(options: PoolOptions): TunnelPool {
  return new Pool(options, openTunnel);
}
