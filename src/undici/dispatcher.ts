import type { ConnectionOptions } from 'node:tls';
import undici, { type Agent, type Dispatcher } from 'undici';
import { checkBoolean, checkInteger, configError, optional, optionError } from '../core/check.js';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { checkCall } from '../http/connection.js';
import { originOpener } from '../http/undici-connector.js';
import type { ConnectionSettings } from './connection.js';
import { type Attempt, Exchange } from './exchange.js';
import { newerHandler } from './handlers.js';
import { OriginPool } from './origin-pool.js';

type Options = Omit<Agent.Options, 'tls'> & { tls?: ConnectionOptions; replay?: boolean };
type Callback = (error: Error | null, result?: null) => void;

interface Settings {
  replay: boolean;
  connections: number;
  maxOrigins: number;
  usual: ConnectionSettings;
  /** For an upgrade, which takes its socket away. */
  http1: ConnectionSettings;
}

function checkUndici(): void {
  // It exports no version. This came with 7.0, as did the handlers that we give it.
  if ((undici as { cacheStores?: unknown }).cacheStores) return;
  const cure = 'Upgrade undici, or use undiciConnector (tunnelpool/http)';
  throw configError(`createDispatcher needs undici 7 or later, and an older one is installed. ${cure}`);
}

function settingsOf(dialer: Dialer, options: Options): Settings {
  const { tls, connect, factory, replay, connections, maxOrigins, clientTtl, ...client } = options;
  if (factory || typeof connect === 'function')
    throw optionError(factory ? 'factory' : 'connect', 'would make connections that go around the tunnel');
  checkCall('createDispatcher', 'tls', tls);
  const limitOf = (name: string, value: unknown): number =>
    value && value !== Infinity ? checkInteger(name, value, 1) : Infinity;
  // As in undici, `connect` may hold the options of TLS too.
  const { timeout, socketPath, ...more } = { ...connect } as { timeout?: number; socketPath?: string };
  const tlsOptions = { maxCachedSessions: client.maxCachedSessions, ...tls, ...more };
  const http1: ConnectionSettings = {
    open: originOpener(dialer, tlsOptions),
    client: { socketPath, ...client },
    connectTimeoutMs: checkInteger('connectTimeout', timeout ?? client.connectTimeout ?? 0, 0),
    ttlMs: limitOf('clientTtl', clientTtl),
    h2c: false,
  };
  // A Client checks the rest, and connects to nothing before its first request.
  new undici.Client('http://localhost', http1.client);
  const open = client.allowH2
    ? originOpener(dialer, { ALPNProtocols: ['h2', 'http/1.1'], ...tlsOptions })
    : http1.open;
  return {
    replay: optional('replay', replay, checkBoolean) ?? true,
    connections: limitOf('connections', connections),
    maxOrigins: limitOf('maxOrigins', maxOrigins),
    usual: { ...http1, open, h2c: 'useH2c' in client && client.useH2c === true },
    http1: { ...http1, open: originOpener(dialer, { ...tlsOptions, ALPNProtocols: ['http/1.1'] }) },
  };
}

/** A pool for each origin that is in use. */
class Origins {
  /** Why it takes no more requests. */
  refusal: Error | undefined;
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

  /** Without an error, its requests run to their end. */
  end(error?: Error): Promise<void> {
    this.refusal = error ? new undici.errors.ClientDestroyedError() : this.refusal;
    this.refusal ??= new undici.errors.ClientClosedError();
    for (const pool of [...this.#pools.values()]) {
      if (error) pool.destroy(error);
      pool.close();
    }
    return new Promise((resolve) => (this.#pools.size === 0 ? resolve() : this.#onEmpty.push(resolve)));
  }

  #poolFor(options: Dispatcher.DispatchOptions & { allowH2?: boolean }): OriginPool {
    if (this.refusal) throw this.refusal;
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
 */
export function createDispatcher(
  dialer: Dialer,
  options?: Omit<Agent.Options, 'tls'> & { tls?: ConnectionOptions; replay?: boolean },
): Dispatcher {
  checkDialer('dialer', dialer);
  checkCall('createDispatcher', 'the options of createDispatcher', options);
  checkUndici();
  const origins = new Origins(settingsOf(dialer, options ?? {}));
  const end = (error: Error | undefined, callback: unknown): Promise<void> | undefined => {
    const ended = origins.end(error);
    if (typeof callback !== 'function') return ended;
    return void ended.then(() => (callback as Callback)(null, null));
  };
  // The Agent brings `request`, `compose` and the like, and the limits that undici's WebSocket reads. It never connects.
  const agent = new undici.Agent({ ...options, tls: undefined });
  Object.defineProperties(agent, {
    closed: { get: () => origins.refusal !== undefined },
    destroyed: { get: () => origins.refusal instanceof undici.errors.ClientDestroyedError },
  });
  return Object.assign(agent, {
    dispatch: (request: Dispatcher.DispatchOptions, handler: object) => (
      origins.dispatch(request, handler),
      true
    ),
    close: (callback?: Callback) => end(undefined, callback),
    destroy: (first?: Error | Callback | null, second?: Callback) =>
      typeof first === 'function'
        ? end(new undici.errors.ClientDestroyedError(), first)
        : end(first ?? new undici.errors.ClientDestroyedError(), second),
  });
}
