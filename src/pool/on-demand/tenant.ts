import { onAbort } from '../../core/abort.js';
import { MAX_TIMER_MS } from '../../core/check.js';
import { type BoundListener, boundListener, type DrainLimit } from '../../core/dialer.js';
import { hostError, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import type { Cancel } from '../../core/time/clock.js';
import type { CallerLimits } from '../../core/time/deadline.js';
import type { Channel } from '../../ssh/channels/channel.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import { credentialsOf, type HostSettings, identityOf } from '../../ssh/settings.js';
import { ownError } from '../dials/no-host.js';
import { pinnedRoute } from '../dials/routing.js';
import { type GroupContext, HostGroup } from '../host-group.js';
import { isRefusedLogin } from '../hosts/retry.js';
import type { Release } from '../hosts/slots.js';
import { type Demand, Supervisor } from '../hosts/supervisor.js';
import type { HostStatus } from '../types.js';
import type { Places } from './places.js';

export interface TenantContext extends Pick<GroupContext, 'settings' | 'events' | 'openTunnel'> {
  places: Places;
  /** It has become idle, or is no longer. */
  idleChanged(tenant: Tenant, idle: boolean): void;
  refused(tenant: Tenant, error: TunnelError): void;
}

/** Equal for settings that may share a tunnel. */
export function loginOf(host: HostSettings): string {
  return identityOf(host) + credentialsOf(host);
}

/**
 * One key of an on-demand pool, from its first call until it leaves. Its calls wait in its own group, which has no host
 * until it gets a place.
 */
export class Tenant implements Demand {
  readonly key: string;
  /** As of the latest call. */
  host: HostSettings;
  readonly #context: TenantContext;
  readonly #group: HostGroup;
  readonly #leaveLine: Cancel;
  #releasePlace: Release | undefined;
  #calls = 0;
  #listeners = 0;
  #idle = false;
  /** The failure that waiting does not mend, until the next call. */
  #lastingFailure: TunnelError | undefined;

  constructor(key: string, host: HostSettings, context: TenantContext) {
    this.key = key;
    this.host = host;
    this.#context = context;
    const { settings, events, openTunnel } = context;
    const resources = { ...settings.resources, windows: settings.resources.windows.share() };
    this.#group = new HostGroup({
      settings: { ...settings, resources },
      events,
      openTunnel,
      demand: this,
      loadChanged: () => this.#review(),
    });
    this.#leaveLine = context.places.wait((release) => {
      this.#releasePlace = release;
      this.#startHost();
    });
  }

  get hasPlace(): boolean {
    return this.#releasePlace !== undefined;
  }

  get hasUsableTunnel(): boolean {
    return this.#supervisor?.tunnel?.usable === true;
  }

  get givenUp(): boolean {
    return this.#lastingFailure !== undefined;
  }

  /** A listener is no new call, so it does not send a refused credential again. */
  get wanted(): boolean {
    if (!this.#lastingFailure) return this.#calls + this.#listeners > 0;
    return this.#listeners > 0 && !isRefusedLogin(this.#lastingFailure);
  }

  get #supervisor(): Supervisor | undefined {
    const entry = this.#group.hosts.named(this.key);
    return entry instanceof Supervisor ? entry : undefined;
  }

  failed(cause: TunnelError): void {
    // The loss of a silent tunnel does not undo the refusal of its replacement.
    if (!cause.retryable) this.#lastingFailure = cause;
    if (isRefusedLogin(cause)) this.#context.refused(this, cause);
  }

  open<T>(
    host: HostSettings,
    request: ChannelRequest,
    { signal, timeoutMs }: CallerLimits,
    use: (channel: Channel) => T,
  ): Promise<T> {
    const { dispatcher, hosts } = this.#group;
    const defaultMs = host.deadlines.dialMs;
    return this.#call(host, timeoutMs ?? defaultMs, () =>
      dispatcher.open(request, pinnedRoute(hosts, this.key), { signal, timeoutMs, defaultMs }, use),
    );
  }

  listen(host: HostSettings, at: unknown, onSocket: unknown): Promise<BoundListener> {
    const { dialMs } = host.deadlines;
    return this.#call(host, dialMs, async () =>
      this.#hold(await this.#group.listen(this.key, at, onSocket, dialMs)),
    );
  }

  /** The sockets of hosts that it has replaced count as its own. */
  status(): HostStatus | undefined {
    const [current, ...replaced] = this.#group.status();
    if (!this.hasPlace || !current) return undefined;
    return { ...current, sockets: replaced.reduce((sum, { sockets }) => sum + sockets, current.sockets) };
  }

  /** It keeps its place until its last tunnel is closed. A second call may shorten the drain. */
  async close(drain: DrainLimit, why: string): Promise<void> {
    this.#leaveLine();
    await this.#group.close(drain, hostError(this.host, 'closed', why, { phase: 'wait' }), why);
    this.#releasePlace?.();
    this.#releasePlace = undefined;
  }

  async #call<T>(host: HostSettings, deadlineMs: number, work: () => Promise<T>): Promise<T> {
    this.#calls++;
    this.#lastingFailure = undefined;
    this.#review();
    this.#use(host);
    const earlierError = this.#supervisor?.lastError;
    try {
      return await work();
    } catch (error) {
      if (!(error instanceof TunnelError) || error.reason !== 'no-host') throw error;
      throw this.#explainNoHost(host, earlierError, deadlineMs);
    } finally {
      this.#calls--;
      this.#review();
    }
  }

  #explainNoHost(host: HostSettings, earlierError: TunnelError | undefined, deadlineMs: number): TunnelError {
    const entry = this.#group.hosts.named(this.key);
    if (entry) return this.#lastingFailure ?? ownError(entry, earlierError, deadlineMs);
    const message = `no place came free within ${formatMs(deadlineMs)}: all hosts are in use (maxHosts)`;
    return hostError(host, 'timeout', message, { phase: 'wait' });
  }

  /** The latest call's functions and policies serve the next attempt, even if they replace nothing. */
  #use(host: HostSettings): void {
    const supervisor = this.#supervisor;
    const before = this.host;
    this.host = host;
    if (!this.hasPlace) return;
    if (!supervisor || (host !== before && loginOf(host) !== loginOf(before))) {
      this.#startHost();
      return;
    }
    supervisor.update(host);
    supervisor.wake();
  }

  /** The sockets of the host before it run to their end. */
  #startHost(): void {
    this.#group.replace(new Map([[this.key, this.#group.supervise(this.host)]]), {
      ms: MAX_TIMER_MS,
      patient: true,
    });
  }

  #hold(listener: BoundListener): BoundListener {
    const { closing } = this.#group;
    const { address } = listener;
    closing.throwIfAborted();
    // Its owner may not be the one who evicts.
    const unwatch = onAbort(closing, () => {
      const error = closing.reason as TunnelError;
      this.#context.events.emit('listener', { host: this.key, address, listening: false, error });
    });
    let held = true;
    this.#listeners++;
    const close: BoundListener['close'] = async (options) => {
      await listener.close(options);
      if (!held) return;
      held = false;
      unwatch();
      this.#listeners--;
      this.#review();
    };
    return boundListener({ address, close });
  }

  #review(): void {
    const idle = this.#calls + this.#listeners === 0 && !this.#group.hasSockets;
    if (idle === this.#idle || this.#group.closing.aborted) return;
    this.#idle = idle;
    this.#context.idleChanged(this, idle);
  }
}
