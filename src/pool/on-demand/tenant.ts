import { onAbort, underEither } from '../../core/abort.js';
import { type BoundListener, boundListener, type DrainLimit, ENDLESS_DRAIN } from '../../core/dialer.js';
import { hostError, TunnelError } from '../../core/errors.js';
import type { HostKey } from '../../core/host-key.js';
import { formatMs } from '../../core/text.js';
import type { Cancel } from '../../core/time/clock.js';
import type { CallerLimits } from '../../core/time/deadline.js';
import type { Channel } from '../../ssh/channels/channel.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { acceptsKey } from '../../ssh/reverify.js';
import { credentialsOf, type Defaults, type HostSettings, identityOf } from '../../ssh/settings.js';
import { ownError } from '../dial/no-host.js';
import { type Pin, pinnedRoute } from '../dial/picker.js';
import { type GroupContext, HostGroup } from '../host-group.js';
import { isRefusedLogin } from '../host/connect-policy.js';
import type { Demand, Host, Release } from '../host/host.js';
import type { HostStatus } from '../types.js';
import { ExpiringMap } from './expiring-map.js';
import type { HostSemaphore } from './host-semaphore.js';
import { resourcesForTenant } from './tenant-settings.js';

/** Past this many, an id's least recent login is closed, unless a call or a listener needs it. */
const MAX_LOGINS = 4;

export interface TenantContext extends Pick<GroupContext, 'settings' | 'events' | 'openTunnel'> {
  idleMs: number;
  places: HostSemaphore;
  /** It has become idle, or is no longer. */
  idleChanged(tenant: Tenant, idle: boolean): void;
  refused(settings: HostSettings, error: TunnelError): void;
}

/** Equal for settings that may share a tunnel. */
export function loginOf(settings: HostSettings): string {
  return `${identityOf(settings)} ${credentialsOf(settings)} ${settings.resume?.forMs}`;
}

/** A call, or the listener that it has become. */
interface User {
  settings: HostSettings;
  listens: boolean;
}

/** The calls of one id that share an address, a user and a credential, and so a host. */
class Login implements Demand {
  /** Its `key`, unless `idWithout` has made it. */
  readonly id: string;
  /** The `loginOf` all its calls. */
  readonly key: string;
  /** Missing until the id has a place. */
  host: Host | undefined;
  /** The calls and listeners that need it, oldest first. */
  readonly users = new Set<User>();
  /** The failure that waiting does not mend, until the next call. */
  lastingFailure: TunnelError | undefined;
  readonly #context: TenantContext;
  #settings: HostSettings;

  constructor(id: string, settings: HostSettings, context: TenantContext) {
    this.id = id;
    this.key = loginOf(settings);
    this.#settings = settings;
    this.#context = context;
  }

  /** Its oldest user's. Their functions and their policy serve the next attempt, so no later call can spoil that. */
  get settings(): HostSettings {
    const [oldest] = this.users;
    return (this.#settings = oldest?.settings ?? this.#settings);
  }

  get needed(): boolean {
    return this.users.size > 0;
  }

  get givenUp(): boolean {
    return this.lastingFailure !== undefined;
  }

  /** A listener is no new call, so it does not send a refused credential again. */
  get wanted(): boolean {
    if (!this.lastingFailure) return this.needed;
    return !isRefusedLogin(this.lastingFailure) && [...this.users].some(({ listens }) => listens);
  }

  failed(cause: TunnelError): void {
    // The loss of a silent tunnel does not undo the refusal of its replacement.
    if (!cause.retryable) this.lastingFailure = cause;
    if (isRefusedLogin(cause)) this.#context.refused(this.settings, cause);
  }

  /** A host-key policy has failed the login. If that was another call's, and this call's accepts the key, it tries again. */
  async idToRetry(
    key: HostKey,
    settings: HostSettings,
    endsAt: number,
    signal: AbortSignal,
  ): Promise<string | undefined> {
    if (this.host?.tried === settings) return undefined;
    const leftMs = Math.ceil(endsAt - performance.now()) + 1;
    return (await acceptsKey(key, settings, leftMs, signal)) ? this.id : undefined;
  }

  /** A call's policy has refused a tunnel that others may be using. It gets one login of its own, which may meet a new key. */
  idWithout({ fingerprint }: HostKey): string | undefined {
    return this.id.includes(fingerprint) ? undefined : `${this.id} not ${fingerprint}`;
  }
}

/**
 * One id of an on-demand pool, from its first call until it leaves. Its calls wait in its own group, which has no host
 * until it gets a place. A call is carried only by a tunnel that its own credential opened and its own policy accepts.
 */
export class Tenant {
  readonly id: string;
  /** Their keyring holds the private keys that its calls have parsed. */
  readonly defaults: Defaults;
  readonly #context: TenantContext;
  readonly #group: HostGroup;
  readonly #leaveLine: Cancel;
  /** By each login's own id. */
  readonly #logins = new Map<string, Login>();
  /** All but the one that has served the latest call, the least recent first. */
  readonly #earlier: ExpiringMap<Login, undefined>;
  #latest: Login | undefined;
  #releasePlace: Release | undefined;
  #idle = false;

  constructor(id: string, defaults: Defaults, context: TenantContext) {
    this.id = id;
    this.defaults = defaults;
    this.#context = context;
    this.#earlier = new ExpiringMap(context.idleMs, (login) => {
      if (login.needed) this.#earlier.set(login, undefined);
      else this.#drop(login);
    });
    const { settings, events, openTunnel } = context;
    this.#group = new HostGroup({
      settings: { ...settings, resources: resourcesForTenant(settings) },
      events,
      openTunnel,
      loadChanged: () => this.#review(),
    });
    this.#leaveLine = context.places.wait((release) => {
      this.#releasePlace = release;
      this.#startHosts();
    });
  }

  get hasPlace(): boolean {
    return this.#releasePlace !== undefined;
  }

  hasUsableTunnel(settings: HostSettings): boolean {
    return this.#logins.get(loginOf(settings))?.host?.tunnel?.usable === true;
  }

  /** A check has logged in with this `loginOf`. */
  skipDelay(checked: string): void {
    for (const { key, host } of this.#logins.values()) if (key === checked) host?.skipDelay();
  }

  open<T>(
    settings: HostSettings,
    request: ChannelRequest,
    { signal, timeoutMs }: CallerLimits,
    use: (channel: Channel) => T,
  ): Promise<T> {
    const { dispatcher, hosts } = this.#group;
    return this.#call(settings, timeoutMs ?? settings.deadlines.dialMs, signal, (pin, _, leftMs) => {
      const limits = { signal, timeoutMs: timeoutMs && leftMs, defaultMs: leftMs };
      return dispatcher.open(request, pinnedRoute(hosts, pin), limits, use);
    });
  }

  listen(settings: HostSettings, at: unknown, onSocket: unknown): Promise<BoundListener> {
    return this.#call(settings, settings.deadlines.dialMs, undefined, async (pin, login, leftMs) =>
      this.#keepListener(login, settings, await this.#group.listen(pin, at, onSocket, leftMs)),
    );
  }

  /** That of its latest login, with the sockets of all. */
  status(): HostStatus | undefined {
    const all = this.#group.status();
    const latest = this.#latest?.host?.status() ?? all[0];
    if (!this.hasPlace || !latest) return undefined;
    return { ...latest, sockets: all.reduce((sum, { sockets }) => sum + sockets, 0) };
  }

  /** It keeps its place until its last tunnel is closed. A second call may shorten the drain. */
  async close(drain: DrainLimit, why: string): Promise<void> {
    this.#leaveLine();
    this.#earlier.clear();
    const [login] = this.#logins.values();
    const named = (this.#latest ?? login)?.settings ?? { name: this.id, label: this.id, address: '' };
    try {
      await this.#group.close(drain, hostError(named, 'closed', why, { phase: 'wait' }), why);
    } finally {
      this.#releasePlace?.();
      this.#releasePlace = undefined;
    }
  }

  /** Calls that share a login may differ in their host-key policies, and none fails by another's verdict. */
  async #call<T>(
    settings: HostSettings,
    deadlineMs: number,
    signal: AbortSignal | undefined,
    work: (pin: Pin, login: Login, leftMs: number) => Promise<T>,
  ): Promise<T> {
    const endsAt = performance.now() + deadlineMs;
    const user = { settings, listens: false };
    let login = this.#enter(loginOf(settings), user);
    try {
      for (let leftMs = deadlineMs; ; leftMs = Math.max(1, Math.floor(endsAt - performance.now()))) {
        const earlierError = login.host?.lastError;
        try {
          return await work({ id: login.id, name: this.id, settings }, login, leftMs);
        } catch (thrown) {
          if (!(thrown instanceof TunnelError) || signal?.aborted) throw thrown;
          const loginFailed = thrown.reason === 'no-host';
          const waitedMs = Math.min(deadlineMs, settings.deadlines.waitMs ?? Infinity);
          const error = loginFailed ? this.#explainNoHost(login, earlierError, waitedMs) : thrown;
          const { hostKey } = error;
          if (!hostKey || performance.now() >= endsAt) throw error;
          const { closing } = this.#group;
          const nextId = loginFailed
            ? await underEither(closing, signal, (stop) => login.idToRetry(hostKey, settings, endsAt, stop))
            : login.idWithout(hostKey);
          signal?.throwIfAborted();
          closing.throwIfAborted();
          if (!nextId) throw error;
          const before = login;
          login = this.#enter(nextId, user);
          if (login !== before) this.#leave(before, user);
        }
      }
    } finally {
      this.#makeLatest(login);
      this.#leave(login, user);
    }
  }

  #enter(id: string, user: User): Login {
    let login = this.#logins.get(id);
    if (!login) {
      const unused = [...this.#earlier.keys()].filter((each) => !each.needed);
      for (const each of unused.slice(0, Math.max(0, this.#logins.size + 1 - MAX_LOGINS))) this.#drop(each);
      this.#logins.set(id, (login = new Login(id, user.settings, this.#context)));
      this.#earlier.set(login, undefined);
    }
    login.users.add(user);
    login.lastingFailure = undefined;
    this.#review();
    if (login.host?.stopped === false) login.host.update(login.settings);
    else this.#startHosts();
    return login;
  }

  #leave(login: Login, user: User): void {
    login.users.delete(user);
    if (login.host?.stopped === false && login.host.settings !== login.settings)
      login.host.update(login.settings);
    this.#review();
  }

  #makeLatest(login: Login): void {
    if (login === this.#latest || this.#group.closing.aborted) return;
    if (this.#latest) this.#earlier.set(this.#latest, undefined);
    this.#earlier.delete(login);
    this.#latest = login;
  }

  #explainNoHost(login: Login, earlierError: TunnelError | undefined, deadlineMs: number): TunnelError {
    if (login.host) return login.lastingFailure ?? ownError(login.host, earlierError, deadlineMs);
    const message = `no place came free within ${formatMs(deadlineMs)}: all hosts are in use (maxHosts)`;
    return hostError(login.settings, 'timeout', message, { phase: 'wait' });
  }

  #drop(login: Login): void {
    this.#logins.delete(login.id);
    this.#earlier.delete(login);
    if (login.host) this.#startHosts();
  }

  /** Gives a host to each login that needs one. A wrong passphrase closes a host, and the next call tries anew. */
  #startHosts(): void {
    if (!this.hasPlace) return;
    const hosts: Host[] = [];
    for (const login of this.#logins.values()) {
      if (login.needed && (login.host?.stopped ?? true))
        login.host = this.#group.start(login.id, login.settings, login);
      if (login.host) hosts.push(login.host);
    }
    this.#group.replace(hosts, ENDLESS_DRAIN);
  }

  /** Makes a listener a user of its login, so that the tenant is not idle until it closes. */
  #keepListener(login: Login, settings: HostSettings, listener: BoundListener): BoundListener {
    const { closing } = this.#group;
    const { address } = listener;
    closing.throwIfAborted();
    // Whoever evicts the tenant may not be the listener's owner, who learns of it by this event.
    const unwatch = onAbort(closing, () => {
      const error = closing.reason as TunnelError;
      this.#context.events.emit('listener', { host: this.id, address, listening: false, error });
    });
    const user = { settings, listens: true };
    login.users.add(user);
    const close: BoundListener['close'] = async (options) => {
      await listener.close(options);
      unwatch();
      this.#leave(login, user);
    };
    return boundListener({ address, close });
  }

  #review(): void {
    if (this.#group.closing.aborted) return;
    const idle = ![...this.#logins.values()].some((login) => login.needed) && !this.#group.inUse;
    if (idle === this.#idle) return;
    this.#idle = idle;
    this.#context.idleChanged(this, idle);
  }
}
