import type { ConnectionOptions } from 'node:tls';
import undici, { type Agent, type Dispatcher } from 'undici';
import { configError } from '../core/check.js';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { checkCall } from '../http/connection.js';
import { type Attempt, Exchange } from './exchange.js';
import { newerHandler } from './handlers.js';
import { OriginPool } from './origin-pool.js';
import { type Settings, settingsOf } from './settings.js';

type Callback = (error: Error | null, result?: null) => void;

/** As in undici, a method gives a promise only if it is given no callback. */
function settle(ended: Promise<void>, callback: Callback | undefined): Promise<void> | undefined {
  return typeof callback === 'function' ? void ended.then(() => callback(null, null)) : ended;
}

function checkUndici(): void {
  // It exports no version. This came with 7.0, as did the handlers that we give it.
  if ((undici as { cacheStores?: unknown }).cacheStores) return;
  const cure = 'Upgrade undici, or use undiciConnector (tunnelpool/http)';
  throw configError(`createDispatcher needs undici 7 or later, and an older one is installed. ${cure}`);
}

/** A pool for each origin that is in use. */
class Origins {
  state: 'open' | 'closed' | 'destroyed' = 'open';
  readonly #settings: Settings;
  readonly #pools = new Map<string, OriginPool>();
  readonly #onEmpty: (() => void)[] = [];

  constructor(settings: Settings) {
    this.#settings = settings;
  }

  dispatch(options: Dispatcher.DispatchOptions, handler: object): void {
    let pool: OriginPool | undefined;
    const place = (attempt: Attempt): void => (pool ??= this.#poolFor(options)).add(attempt);
    new Exchange(options, newerHandler(handler), this.#settings.replay, place).start();
  }

  destroy(error: Error = new undici.errors.ClientDestroyedError()): Promise<void> {
    this.state = 'destroyed';
    for (const pool of this.#pools.values()) pool.destroy(error);
    return this.close();
  }

  /** Its requests run to their end. */
  close(): Promise<void> {
    if (this.state === 'open') this.state = 'closed';
    for (const pool of this.#pools.values()) pool.close();
    return new Promise((resolve) => (this.#pools.size === 0 ? resolve() : this.#onEmpty.push(resolve)));
  }

  #poolFor(options: Dispatcher.DispatchOptions & { allowH2?: boolean }): OriginPool {
    if (this.state === 'closed') throw new undici.errors.ClientClosedError();
    if (this.state === 'destroyed') throw new undici.errors.ClientDestroyedError();
    const { usual, http1, connections, maxOrigins } = this.#settings;
    const origin = String(options.origin);
    const mayBeH2 = !options.upgrade && options.method !== 'CONNECT' && options.allowH2 !== false;
    const key = mayBeH2 ? origin : `${origin} http1`;
    const known = this.#pools.get(key);
    if (known) return known;

    const others = (): Set<string> => new Set([...this.#pools.values()].map((each) => each.origin));
    if (this.#pools.size >= maxOrigins && others().add(origin).size > maxOrigins) {
      const message = `requests to ${maxOrigins} other origins hold connections (maxOrigins)`;
      throw new TunnelError('overloaded', message, { code: 'UND_ERR_MAX_ORIGINS_REACHED' });
    }
    const pool: OriginPool = new OriginPool(origin, mayBeH2 ? usual : http1, connections, () => {
      if (this.#pools.get(key) === pool) this.#pools.delete(key);
      if (this.#pools.size === 0) for (const resolve of this.#onEmpty.splice(0)) resolve();
    });
    this.#pools.set(key, pool);
    return pool;
  }
}

/**
 * A dispatcher for fetch, undici and Fastify, whose connections go through the dialer. It leaves a draining tunnel between
 * requests. Unless `replay` is false, it sends a GET, HEAD or OPTIONS request again, twice at most, when its tunnel falls
 * silent or is lost before any of the response has come. It needs undici 7 or later.
 *
 * The first answer wins. Any other request changes tunnel only before it is written. Draining and silent sockets do not
 * count towards `connections`, and upgrades use HTTP/1.1. A request's `servername`, or else its Host header, overrides `tls.servername`.
 */
export function createDispatcher(
  dialer: Dialer,
  options?: Omit<Agent.Options, 'tls'> & { tls?: ConnectionOptions; replay?: boolean },
): Dispatcher {
  checkDialer('dialer', dialer);
  checkCall('createDispatcher', 'the options of createDispatcher', options);
  checkUndici();
  const origins = new Origins(settingsOf(dialer, options ?? {}));
  // The Agent brings `request`, `compose` and the like, and the limits that undici's WebSocket reads. It never connects.
  const agent = new undici.Agent(options as Agent.Options);
  Object.defineProperties(agent, {
    closed: { get: () => origins.state !== 'open' },
    destroyed: { get: () => origins.state === 'destroyed' },
  });
  return Object.assign(agent, {
    dispatch(request: Dispatcher.DispatchOptions, handler: object): boolean {
      origins.dispatch(request, handler);
      // The line has no limit, so the caller never has to wait for `drain`.
      return true;
    },
    close: (callback?: Callback) => settle(origins.close(), callback),
    destroy: (first?: Error | Callback | null, second?: Callback) =>
      typeof first === 'function'
        ? settle(origins.destroy(), first)
        : settle(origins.destroy(first ?? undefined), second),
  });
}
