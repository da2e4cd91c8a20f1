import { ignore } from '../../core/callback.js';
import type { Cancel } from '../../core/time/clock.js';
import { TunnelError } from '../../core/errors.js';
import type { Channel } from '../../ssh/channels/channel.js';
import type { ChannelRequest } from '../../ssh/connection.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { Route } from './routing.js';
import type { Release } from '../hosts/slots.js';
import type { Supervisor } from '../hosts/supervisor.js';

/** A slow DNS lookup on the host freezes whichever tunnel asks, so more would only freeze more. */
const OPENS_PER_HOST = 2;

export interface RaceEvents {
  opened(channel: Channel): void;
  failed(error: Error): void;
  /** One of its tunnels died or was closed before it answered. */
  dropped(): void;
}

/** A dial's stake in one host. Only one of its opens can win, so they share a slot. */
interface Claim {
  release: Release;
  opens: Map<SshTunnel, Cancel>;
}

/** One request for a channel, and the opens that race for it. */
export class Race {
  readonly request: ChannelRequest;
  readonly route: Route;
  /** The host that it last tried. */
  host: Supervisor | undefined;
  readonly #events: RaceEvents;
  readonly #claims = new Map<Supervisor, Claim>();

  constructor(request: ChannelRequest, route: Route, events: RaceEvents) {
    this.request = request;
    this.route = route;
    this.#events = events;
  }

  get opening(): boolean {
    return this.#claims.size > 0;
  }

  /** Whether it needs a tunnel: it has none, or only silent ones. */
  get stuck(): boolean {
    for (const { opens } of this.#claims.values()) {
      for (const tunnel of opens.keys()) if (!tunnel.silent) return false;
    }
    return true;
  }

  readonly isNewHost = (host: Supervisor): boolean => !this.#claims.has(host);

  /** A host that it already has a slot on, and that has a fresh tunnel now. */
  renewedHost(): Supervisor | undefined {
    for (const [host, { opens }] of this.#claims) {
      const { tunnel } = host;
      if (tunnel?.usable && !opens.has(tunnel) && opens.size < OPENS_PER_HOST) return host;
    }
    return undefined;
  }

  openOn(host: Supervisor, tunnel: SshTunnel): void {
    this.host = host;
    const claim = this.#claims.get(host) ?? {
      release: host.slots.take(),
      opens: new Map<SshTunnel, Cancel>(),
    };
    this.#claims.set(host, claim);
    const cancel = tunnel.open(this.request, (result) => this.#answer(host, claim, tunnel, result));
    claim.opens.set(tunnel, cancel);
  }

  fail(error: Error): void {
    this.#events.failed(error);
  }

  /** Gives up the opens that are left. A channel that still comes is closed. */
  cancel(): void {
    const claims = [...this.#claims.values()];
    this.#claims.clear();
    for (const { release, opens } of claims) {
      release();
      for (const cancel of opens.values()) cancel();
    }
  }

  #answer(host: Supervisor, claim: Claim, tunnel: SshTunnel, result: Channel | TunnelError): void {
    claim.opens.delete(tunnel);
    if (!(result instanceof TunnelError)) {
      this.host = host;
      host.carry(result, claim.release);
      this.#claims.set(host, { ...claim, release: ignore });
      this.#events.opened(result);
    } else if (!tunnel.stopped) {
      // The host's own answer. A target's refusal is final.
      this.host = host;
      this.fail(result);
    } else {
      if (claim.opens.size === 0) {
        this.#claims.delete(host);
        claim.release();
      }
      this.#events.dropped();
    }
  }
}
