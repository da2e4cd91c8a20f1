import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { TunnelError, type Listener, type PoolEvents, type TunnelPool } from '../../index.js';
import { forwardRemote } from '../../proxy/index.js';
import { openProxyError } from './bind.js';
import { isOn, type Destination } from '../destinations.js';
import type { PlannedForward } from './forward-plan.js';
import { formatEndpoint, formatPurpose, type Endpoint } from '../args/forward-spec.js';
import { serveRemoteSocks } from './remote-socks.js';
import { messageOf, report } from '../output/report.js';

const RETRY_MS = 2000;
const LONGEST_DRAIN_MS = 2 ** 31 - 1;
/** The tunnel's failures, which the pool reports and mends. Any other is the host's answer. */
const OUTAGES = ['no-host', 'lost', 'unhealthy', 'timeout', 'closed'];

/**
 * One -R, on each of its destinations. The pool would renew a listener on each new tunnel, but not say when it
 * has. We ask again ourselves, so that the log and /readyz can tell while a host holds the old tunnel's port.
 */
export class RemoteForward {
  readonly #pool: TunnelPool;
  readonly #forward: PlannedForward;
  readonly #listen: Endpoint;
  readonly #listeners: Set<Listener>;
  readonly #serving = new Set<string>();
  readonly #refused = new Set<string>();
  #wasGranted = false;

  constructor(
    pool: TunnelPool,
    forward: PlannedForward,
    insecureOpenProxy: boolean,
    listeners: Set<Listener>,
  ) {
    const { listen, label, to } = forward;
    this.#pool = pool;
    this.#forward = forward;
    this.#listeners = listeners;
    this.#listen =
      'path' in listen
        ? listen
        : { host: listen.host === '*' ? '0.0.0.0' : (listen.host ?? 'localhost'), port: listen.port };
    const isPrivate = 'path' in this.#listen || /^(localhost|127(\.\d+){3}|::1)$/.test(this.#listen.host);
    if (to === 'socks' && !isPrivate && !insecureOpenProxy) {
      throw openProxyError(label, formatEndpoint(this.#listen));
    }
  }

  /** Whether some host listens for it now. */
  get isServed(): boolean {
    return this.#serving.size > 0;
  }

  /** Ends only by rejecting: after the signal, or because the command should give up. */
  async keepOpen(signal: AbortSignal): Promise<void> {
    await Promise.all(this.#forward.destinations.map((destination) => this.#openOn(destination, signal)));
  }

  async #openOn(destination: Destination, signal: AbortSignal): Promise<never> {
    const { name } = destination;
    const to = await this.#targetFor(destination, signal);
    // A port that the host picked is asked for by number from then on.
    for (let listen = this.#listen; ;) {
      const listener = await this.#request(destination, { listen, to }, signal);
      await this.#keep(listener, signal);
      listen = listener.address;
      this.#serving.add(name);
      this.#refused.delete(name);
      this.#wasGranted = true;
      report.info(`${name}: listening on ${formatEndpoint(listen)}: ${formatPurpose(this.#forward)}`);

      await this.#endOfTunnel(name);
      signal.throwIfAborted();
      this.#serving.delete(name);
      // A tunnel that was only replaced may still carry streams, which run to their end.
      void listener.close({ drainMs: LONGEST_DRAIN_MS }).then(() => this.#listeners.delete(listener));
      // The pool reports an attempt just before it puts the new tunnel to use.
      await nextTurn(undefined, { signal });
    }
  }

  async #request(
    destination: Destination,
    options: { listen: Endpoint; to: Endpoint },
    signal: AbortSignal,
  ): Promise<Listener> {
    for (;;) {
      try {
        return await forwardRemote(this.#pool.host(destination.name), options);
      } catch (error) {
        if (!(error instanceof TunnelError) || error.reason === 'config') throw error;
        if (!OUTAGES.includes(error.reason)) this.#noteRefusal(destination, error);
        await sleep(RETRY_MS, undefined, { signal });
      }
    }
  }

  /** A host whose silent tunnel is replaced stays ready, and only its attempt shows that. */
  #endOfTunnel(name: string): Promise<void> {
    return new Promise((resolve) => {
      const end = (): void => {
        this.#pool.off('state', onState);
        this.#pool.off('attempt', onAttempt);
        resolve();
      };
      const onState = ({ host, from }: PoolEvents['state']): void => {
        if (host === name && from === 'ready') end();
      };
      const onAttempt = ({ host, error }: PoolEvents['attempt']): void => {
        if (host === name && !error) end();
      };
      this.#pool.on('state', onState);
      this.#pool.on('attempt', onAttempt);
    });
  }

  async #targetFor(destination: Destination, signal: AbortSignal): Promise<Endpoint> {
    const { to } = this.#forward;
    if (typeof to === 'object') return to;
    const proxy = await serveRemoteSocks(destination);
    await this.#keep(proxy, signal);
    return proxy.address;
  }

  async #keep(listener: Listener, signal: AbortSignal): Promise<void> {
    if (signal.aborted) await listener.close({ drainMs: 0 });
    signal.throwIfAborted();
    this.#listeners.add(listener);
  }

  #noteRefusal(destination: Destination, error: TunnelError): void {
    const { label, destinations } = this.#forward;
    const isNews = !this.#refused.has(destination.name);
    this.#refused.add(destination.name);
    const isRefusedByAll = !this.#wasGranted && this.#refused.size === destinations.length;
    if (isRefusedByAll && isOn(destination, 'exitonforwardfailure')) {
      throw new Error(`${label}: ${messageOf(error)}`, { cause: error });
    }
    report[isNews ? 'info' : 'detail'](
      `${label} is refused, and will be asked for again: ${messageOf(error)}`,
    );
  }
}
