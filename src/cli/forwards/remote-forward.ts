import { setTimeout as sleep } from 'node:timers/promises';
import { formatAddress, type Endpoint } from '../../core/address.js';
import { TunnelError, type BoundListener, type PoolEvents, type TunnelPool } from '../../index.js';
import { isLoopback } from '../../proxy/access.js';
import { forwardRemote } from '../../proxy/index.js';
import { isOn } from '../../ssh-config/ssh-settings.js';
import { openProxyError } from './bind.js';
import type { Destination } from '../destinations.js';
import type { PlannedForward } from './forward-plan.js';
import { formatPurpose } from '../args/forward-spec.js';
import { serveRemoteSocks } from './remote-socks.js';
import { report } from '../output/report.js';

const RETRY_MS = 2000;

/** Any other failure is the tunnel's, which the pool reports and mends. */
function isRefusal(error: TunnelError): boolean {
  return error.reason === 'target-prohibited';
}

/**
 * One -R, on each of its destinations. It asks each host until that has granted the address once. From then on
 * the pool renews the listener, and the log and /readyz follow the pool's `listener` event.
 */
export class RemoteForward {
  readonly #pool: TunnelPool;
  readonly #forward: PlannedForward;
  readonly #listen: Endpoint;
  readonly #listeners: Set<BoundListener>;
  readonly #isOpenProxy: boolean;
  readonly #serving = new Set<string>();
  readonly #refused = new Set<string>();
  /** By destination, who waits for the end of its next request. */
  readonly #awaited = new Map<string, () => void>();
  #wasGranted = false;
  #mayGiveUp = (): boolean => true;

  constructor(
    pool: TunnelPool,
    forward: PlannedForward,
    insecureOpenProxy: boolean,
    listeners: Set<BoundListener>,
  ) {
    const { listen, label, to } = forward;
    this.#pool = pool;
    this.#forward = forward;
    this.#listeners = listeners;
    this.#isOpenProxy = insecureOpenProxy;
    this.#listen =
      'path' in listen
        ? listen
        : { host: listen.host === '*' ? '0.0.0.0' : (listen.host ?? 'localhost'), port: listen.port };
    const isPrivate =
      'path' in this.#listen || this.#listen.host === 'localhost' || isLoopback(this.#listen.host);
    if (to === 'socks' && !isPrivate && !insecureOpenProxy) throw openProxyError(label);
  }

  /** Whether some host listens for it now. */
  get isServed(): boolean {
    return this.#serving.size > 0;
  }

  /**
   * Resolves once every destination has granted it. Rejects after the signal, or for ExitOnForwardFailure if
   * `mayGiveUp` agrees.
   */
  async open(signal: AbortSignal, mayGiveUp: () => boolean): Promise<void> {
    this.#mayGiveUp = mayGiveUp;
    await Promise.all(this.#forward.destinations.map((destination) => this.#openOn(destination, signal)));
  }

  /** Resolves once this destination has granted or refused it, or a request to it has failed. */
  answered(name: string): Promise<void> {
    const isAsked = this.#forward.destinations.some((destination) => destination.name === name);
    if (!isAsked || this.#serving.has(name) || this.#refused.has(name)) return Promise.resolve();
    return new Promise((resolve) => this.#awaited.set(name, resolve));
  }

  async #openOn(destination: Destination, signal: AbortSignal): Promise<void> {
    const listener = await this.#requestUntilGranted(destination, signal);
    if (signal.aborted) await listener.close({ drainMs: 0 });
    signal.throwIfAborted();
    this.#listeners.add(listener);
    this.#noteGrant(destination, listener.address);
    this.#pool.on('listener', (event) => {
      // Two forwards may want one address on one host, so an equal address is not enough.
      if (event.address === listener.address) this.#follow(destination, event);
    });
  }

  async #requestUntilGranted(destination: Destination, signal: AbortSignal): Promise<BoundListener> {
    const { to } = this.#forward;
    const remote = this.#pool.host(destination.name);
    for (;;) {
      try {
        return await (typeof to === 'object'
          ? forwardRemote(remote, { listen: this.#listen, to })
          : serveRemoteSocks(remote, this.#listen, destination, this.#isOpenProxy));
      } catch (error) {
        if (!(error instanceof TunnelError) || error.reason === 'config') throw error;
        if (isRefusal(error)) this.#noteRefusal(destination, error);
        this.#awaited.get(destination.name)?.();
        await sleep(RETRY_MS, undefined, { signal });
      }
    }
  }

  #follow(destination: Destination, { address, error }: PoolEvents['listener']): void {
    if (!error) {
      this.#noteGrant(destination, address);
      return;
    }
    this.#serving.delete(destination.name);
    if (isRefusal(error)) this.#noteRefusal(destination, error);
    else report.detail(`${this.#forward.label} is down, and will be renewed: ${error.message}`);
  }

  #noteGrant({ name }: Destination, address: Endpoint): void {
    this.#serving.add(name);
    this.#refused.delete(name);
    this.#wasGranted = true;
    this.#awaited.get(name)?.();
    report.info(`${name}: listening on ${formatAddress(address)}: ${formatPurpose(this.#forward)}`);
  }

  #noteRefusal(destination: Destination, error: TunnelError): void {
    const { label, destinations } = this.#forward;
    const isNews = !this.#refused.has(destination.name);
    this.#refused.add(destination.name);
    const isRefusedByAll = !this.#wasGranted && this.#refused.size === destinations.length;
    if (isRefusedByAll && isOn(destination.settings, 'exitonforwardfailure') && this.#mayGiveUp()) {
      throw new Error(`${label}: ${error.message}`, { cause: error });
    }
    // After a grant, a refusal is most likely sshd holding the port for a dead connection, which passes.
    const firstLevel = this.#wasGranted ? 'info' : 'alert';
    report[isNews ? firstLevel : 'detail'](
      `${label} is refused, and will be asked for again: ${error.message}`,
    );
  }
}
