import { setTimeout as sleep } from 'node:timers/promises';
import { formatAddress, type Endpoint } from '../../core/address.js';
import { onAbort } from '../../core/abort.js';
import { ignore } from '../../core/callback.js';
import { TunnelError, type BoundListener, type PoolEvents } from '../../index.js';
import { isLoopback } from '../../proxy/access.js';
import { listenRemotely } from '../../proxy/listener.js';
import { isOn } from '../../ssh-config/ssh-settings.js';
import { openProxyError } from './bind.js';
import type { Destination } from '../destinations.js';
import type { PlannedForward, Running } from './forward-plan.js';
import { formatPurpose } from '../args/forward-spec.js';
import { serveRemoteSocks } from './remote-socks.js';
import { report } from '../output/report.js';

const RETRY_MS = 2000;
const CONNECT_MS = 10_000;

/** A -R on one of its destinations. */
interface Share {
  dropped: AbortController;
  listener?: BoundListener;
}

/**
 * One -R, on each of its destinations. It asks each host until that has granted the address once. From then on
 * the pool renews the listener, and the log and /readyz follow the pool's `listener` event.
 */
export class RemoteForward {
  readonly #forward: PlannedForward;
  readonly #running: Running;
  readonly #listen: Endpoint;
  readonly #serving = new Set<string>();
  readonly #refused = new Set<string>();
  /** By destination, who waits for the end of its next request. */
  readonly #awaited = new Map<string, () => void>();
  readonly #shares = new Map<string, Share>();
  #wasGranted = false;

  constructor(forward: PlannedForward, running: Running) {
    const { listen, label, to } = forward;
    this.#forward = forward;
    this.#running = running;
    const host = ('port' in listen ? listen.host : undefined) ?? 'localhost';
    this.#listen = 'path' in listen ? listen : { host: host === '*' ? '0.0.0.0' : host, port: listen.port };
    const isPrivate = host === 'localhost' || isLoopback(host);
    if (to === 'socks' && !isPrivate && !running.args.insecureOpenProxy) throw openProxyError(label);
  }

  get label(): string {
    return this.#forward.label;
  }

  /** Whether some host listens for it now. */
  get isServed(): boolean {
    return this.#serving.size > 0;
  }

  /** Those of its destinations that `open` has yet to ask. */
  get unasked(): Destination[] {
    return this.#forward.destinations.filter(({ name }) => !this.#shares.has(name));
  }

  isServedBy(name: string): boolean {
    return this.#serving.has(name);
  }

  /**
   * Asks each destination that it has not asked yet, and resolves once those have granted it. Rejects at a stop, or for
   * ExitOnForwardFailure while the command `mayGiveUp`.
   */
  async open(mayGiveUp = (): boolean => false): Promise<void> {
    await Promise.all(
      this.unasked.map(async (destination) => {
        const share: Share = { dropped: new AbortController() };
        this.#shares.set(destination.name, share);
        await this.#openOn(destination, share, mayGiveUp).catch((error: unknown) => {
          if (!share.dropped.signal.aborted) throw error;
        });
      }),
    );
  }

  /** Stops asking all other destinations, and gives their listeners, which the caller is to close. */
  keepOnly(destinations: Destination[]): BoundListener[] {
    const others = [...this.#shares].filter(([name]) => !destinations.some((each) => each.name === name));
    return others.flatMap(([name, { dropped, listener }]) => {
      report.info(`${name}: ${this.label} is no longer forwarded`, { host: name });
      dropped.abort();
      for (const byName of [this.#shares, this.#serving, this.#refused]) byName.delete(name);
      return listener ?? [];
    });
  }

  /** Resolves once this destination has granted or refused it, or a request to it has failed. */
  answered(name: string): Promise<void> {
    const isAsked = this.#forward.destinations.some((destination) => destination.name === name);
    if (!isAsked || this.#serving.has(name) || this.#refused.has(name)) return Promise.resolve();
    return new Promise((resolve) => this.#awaited.set(name, resolve));
  }

  async #openOn(destination: Destination, share: Share, mayGiveUp: () => boolean): Promise<void> {
    const { pool, listeners } = this.#running;
    const signal = AbortSignal.any([this.#running.signal, share.dropped.signal]);
    const listener = await this.#requestUntilGranted(destination, signal, mayGiveUp);
    if (signal.aborted) await listener.close({ drainMs: 0 });
    signal.throwIfAborted();
    listeners.add(listener);
    share.listener = listener;
    this.#noteGrant(destination, listener.address);
    const follow = ({ address, error }: PoolEvents['listener']): void => {
      // Two forwards may want one address on one host, so an equal address is not enough.
      if (address !== listener.address) return;
      if (error) this.#noteFailure(destination, error);
      else this.#noteGrant(destination, address);
    };
    pool.on('listener', follow);
    onAbort(signal, () => pool.off('listener', follow));
  }

  async #requestUntilGranted(
    destination: Destination,
    signal: AbortSignal,
    mayGiveUp: () => boolean,
  ): Promise<BoundListener> {
    const forward = this.#forward;
    const { args, pool } = this.#running;
    const remote = pool.host(destination.name);
    for (;;) {
      try {
        return await (typeof forward.to === 'object'
          ? listenRemotely(remote, { at: this.#listen, connectMs: CONNECT_MS, onError: ignore }, (client) =>
              // A reload may have changed the target.
              client.connectTo(forward.to as Endpoint),
            )
          : serveRemoteSocks(remote, this.#listen, destination, args.insecureOpenProxy));
      } catch (error) {
        signal.throwIfAborted();
        if (!(error instanceof TunnelError) || error.reason === 'config') throw error;
        this.#noteFailure(destination, error, mayGiveUp());
        this.#awaited.get(destination.name)?.();
        await sleep(RETRY_MS, undefined, { signal });
      }
    }
  }

  #noteGrant({ name }: Destination, address: Endpoint): void {
    this.#serving.add(name);
    this.#refused.delete(name);
    this.#wasGranted = true;
    this.#awaited.get(name)?.();
    report.info(`${name}: listening on ${formatAddress(address)}: ${formatPurpose(this.#forward)}`, {
      event: 'listener',
      host: name,
    });
  }

  #noteFailure(destination: Destination, error: TunnelError, mayGiveUp = false): void {
    const { label, destinations } = this.#forward;
    const wasServing = this.#serving.delete(destination.name);
    const fields = { event: 'listener', host: destination.name, error };
    // Any failure but a refusal is the tunnel's, which the pool reports and mends.
    if (error.reason !== 'target-prohibited') {
      if (wasServing) report.detail(`${label} is down, and will be renewed: ${error.message}`, fields);
      return;
    }
    const isNews = !this.#refused.has(destination.name);
    this.#refused.add(destination.name);
    const isRefusedByAll = !this.#wasGranted && this.#refused.size === destinations.length;
    if (isRefusedByAll && isOn(destination.settings, 'exitonforwardfailure') && mayGiveUp) {
      throw new Error(`${label}: ${error.message}`, { cause: error });
    }
    // After a grant, a refusal is most likely sshd holding the port for a dead connection, which passes.
    const firstLevel = this.#wasGranted ? 'info' : 'alert';
    report[isNews ? firstLevel : 'detail'](
      `${label} is refused, and will be asked for again: ${error.message}`,
      fields,
    );
  }
}
