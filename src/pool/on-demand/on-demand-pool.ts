import { EventEmitter } from 'node:events';
import { parseListenAddress } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { checkFunction, checkString } from '../../core/check.js';
import { detached } from '../../core/context.js';
import { checkDial, type CloseOptions, DEFAULT_DRAIN, type DrainLimit, drainOf } from '../../core/dialer.js';
import { restate, TunnelError } from '../../core/errors.js';
import { AFTER_REFUSAL_MS } from '../../core/time/backoff.js';
import { afterRunTime } from '../../core/time/clock.js';
import { type CallerLimits, settleAll } from '../../core/time/deadline.js';
import { type OpenTunnel, openTunnel } from '../../ssh/attempt/attempt.js';
import type { Channel } from '../../ssh/channels/channel.js';
import { commandCalls } from '../../ssh/commands/calls.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { type Defaults, hostSettings, type HostSettings } from '../../ssh/settings.js';
import type { Host, Remote } from '../../ssh/types.js';
import { keepCounters } from '../counters.js';
import { dialWith } from '../dial/dial.js';
import { Events } from '../events.js';
import { checkOnDemandOptions, type OnDemandSettings } from '../options.js';
import type { CheckOptions, CheckResult, HostStatus, OnDemandPool, OnDemandPoolOptions } from '../types.js';
import { ExpiringMap } from './expiring-map.js';
import { HostSemaphore } from './host-semaphore.js';
import { TenantChecks } from './tenant-checks.js';
import { defaultsFor, entryFor } from './tenant-settings.js';
import { loginOf, Tenant, type TenantContext } from './tenant.js';

/** `close` fails the calls of this many tenants in one turn of the event loop. */
const TENANTS_PER_TURN = 100;

const refusalKeyOf = (settings: HostSettings): string => JSON.stringify(settings.name) + loginOf(settings);

interface Refusal {
  id: string;
  login: string;
  error: TunnelError;
}

interface Checked {
  host: HostSettings;
  defaults: Defaults;
}

/** Decides which ids have a host. It holds nothing for any other id, but for a refusal in the last 5 s. */
export class TenantPool extends EventEmitter implements OnDemandPool {
  readonly #settings: OnDemandSettings;
  readonly #context: TenantContext;
  readonly #checks: TenantChecks;
  /** Those that have a place, and those that wait for one. */
  readonly #tenants = new Map<string, Tenant>();
  /** Those that hold a place only until their tunnels are closed. */
  readonly #leaving = new Set<Tenant>();
  readonly #idle: ExpiringMap<Tenant, undefined>;
  /** These outlast their tenants, or a pool that is short of places would send a wrong password with every call. */
  readonly #refusals = new ExpiringMap<string, Refusal>(AFTER_REFUSAL_MS);
  /** Those that were idle, and have just begun to leave. Their places should be free in a moment. */
  readonly #freeing = new Set<Tenant>();
  #closed: TunnelError | undefined;

  constructor(options: unknown, open: OpenTunnel) {
    const settings = checkOnDemandOptions(options);
    super();
    const events = new Events(this);
    this.#settings = settings;
    this.#checks = new TenantChecks(settings, open, (login) => this.#onCheckLoggedIn(login));
    this.#idle = new ExpiringMap(settings.idleMs, (tenant) => this.#dismissIdle(tenant));
    this.#context = {
      settings,
      events,
      openTunnel: open,
      idleMs: settings.idleMs,
      places: new HostSemaphore(settings.maxHosts),
      idleChanged: (tenant, idle) => this.#onIdleChanged(tenant, idle),
      refused: (host, error) =>
        this.#refusals.set(refusalKeyOf(host), { id: host.name, login: loginOf(host), error }),
    };
    keepCounters(this, settings);
  }

  host(id: string, host: Host): Remote {
    checkString('id', id);
    const entry = entryFor(id, host);
    let checked: Checked | undefined;
    const settle = (): Checked => (checked ??= this.#settle(id, entry));
    const open = async <T>(
      request: ChannelRequest,
      limits: CallerLimits,
      use: (channel: Channel) => T,
    ): Promise<T> => {
      limits.signal?.throwIfAborted();
      return this.#call(id, settle(), (tenant, settings) => tenant.open(settings, request, limits, use));
    };
    return {
      dial: async (to, options) => {
        const dial = checkDial(to, options);
        if (this.#closed) throw this.#closed;
        return dialWith(this.#context.events, dial, (use) => open(dial.target, dial, use));
      },
      ...commandCalls((limits, use) => open('session', limits, use)),
      listen: async (at, onSocket) => {
        parseListenAddress('the address', at);
        checkFunction('onSocket', onSocket);
        return this.#call(id, settle(), (tenant, settings) => tenant.listen(settings, at, onSocket));
      },
    };
  }

  check(host: Host, options?: CheckOptions): Promise<CheckResult> {
    return this.#checks.check(host, options);
  }

  async evict(id: string, options?: CloseOptions): Promise<void> {
    checkString('id', id);
    const drain = drainOf(options, this.#settings.drain);
    this.#refusals.deleteWhere((refusal) => refusal.id === id);
    const tenants = this.#all().filter((tenant) => tenant.id === id);
    await settleAll(tenants.map((tenant) => this.#dismiss(tenant, drain, 'it was evicted')));
  }

  status(): HostStatus[] {
    return this.#all().flatMap((tenant) => tenant.status() ?? []);
  }

  async close(options?: CloseOptions): Promise<void> {
    const drain = drainOf(options, this.#settings.drain);
    const { message } = (this.#closed ??= new TunnelError('closed', 'the pool was closed', {
      phase: 'wait',
    }));
    // Those that wait go first, or they would get the places of those that leave.
    const tenants = this.#all().sort((a, b) => Number(a.hasPlace) - Number(b.hasPlace));
    const closed = [this.#checks.close(this.#closed)];
    for (const tenant of tenants) {
      const dismissed = this.#dismiss(tenant, drain, message);
      dismissed.catch(ignore);
      if (closed.push(dismissed) % TENANTS_PER_TURN === 0) await new Promise((next) => setImmediate(next));
    }
    this.#refusals.clear();
    await settleAll(closed);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** A check has no id, so any tenant may use its login. It takes a whole login to cause one walk. */
  #onCheckLoggedIn(login: string): void {
    this.#refusals.deleteWhere((refusal) => refusal.login === login);
    for (const tenant of this.#tenants.values()) tenant.skipDelay(login);
  }

  #all(): Tenant[] {
    return [...this.#tenants.values(), ...this.#leaving];
  }

  /** An id that has a host has parsed its private keys already. */
  #settle(id: string, entry: unknown): Checked {
    const defaults = this.#tenants.get(id)?.defaults ?? defaultsFor(id, this.#settings);
    try {
      return { host: hostSettings(entry, defaults), defaults };
    } catch (error) {
      throw error instanceof TunnelError
        ? restate(error, `${id}: ${error.message}`, { host: id, cause: error.cause })
        : error;
    }
  }

  #call<T>(
    id: string,
    { host, defaults }: Checked,
    call: (tenant: Tenant, host: HostSettings) => Promise<T>,
  ): Promise<T> {
    if (this.#closed) throw this.#closed;
    let tenant = this.#tenants.get(id);
    const refusal = this.#refusals.get(refusalKeyOf(host));
    if (refusal && !tenant?.hasUsableTunnel(host)) throw refusal.error;
    if (!tenant) {
      tenant = new Tenant(id, defaults, this.#context);
      this.#tenants.set(id, tenant);
      this.#makeRoom();
    }
    return call(tenant, host);
  }

  #onIdleChanged(tenant: Tenant, idle: boolean): void {
    if (!idle) {
      this.#idle.delete(tenant);
    } else if (tenant.hasPlace) {
      this.#idle.set(tenant, undefined);
      // Not inside the call that ended its last socket. A caller may also follow that socket with another at once.
      if (this.#context.places.shortage > 0) queueMicrotask(() => this.#makeRoom());
    } else {
      void this.#dismiss(tenant, DEFAULT_DRAIN, 'no call waits for it');
    }
  }

  #makeRoom(): void {
    for (let tenant; this.#context.places.shortage > this.#freeing.size && (tenant = this.#idle.oldest);)
      this.#dismissIdle(tenant);
  }

  #dismissIdle(tenant: Tenant): void {
    const { drain, hedgeMs } = this.#settings;
    const stopCounting = (): void => {
      cancelHedge();
      this.#freeing.delete(tenant);
      this.#makeRoom();
    };
    this.#freeing.add(tenant);
    // A stuck host takes the whole drain, and no call should wait for that while another host is idle.
    const cancelHedge = detached(() => afterRunTime(hedgeMs, stopCounting));
    // The drain is for sockets whose close the host has yet to confirm. Its state event tells if that fails.
    void this.#dismiss(tenant, { ...drain, patient: true }, 'it was idle')
      .catch(ignore)
      .then(stopCounting);
  }

  async #dismiss(tenant: Tenant, drain: DrainLimit, why: string): Promise<void> {
    if (this.#tenants.get(tenant.id) === tenant) this.#tenants.delete(tenant.id);
    this.#idle.delete(tenant);
    this.#leaving.add(tenant);
    await tenant.close(drain, why).finally(() => this.#leaving.delete(tenant));
  }
}

/** Connects nothing until a call comes. Each id has its own host, tunnels and queue. */
export function createOnDemandPool(options?: OnDemandPoolOptions): OnDemandPool {
  return new TenantPool(options, openTunnel);
}
