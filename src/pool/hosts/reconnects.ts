import type { DrainLimit } from '../../core/dialer.js';
import { TunnelError } from '../../core/errors.js';
import type { SshTunnel } from '../../ssh/tunnel.js';

interface Request {
  /** Attempts up to this number began before it. */
  lastOldAttempt: number;
  drain: DrainLimit;
  resolve(drained: Promise<void>): void;
  reject(error: TunnelError): void;
}

/** Closes tunnels, and resolves when they are closed. */
type Drain = (old: SshTunnel[], drain: DrainLimit, why?: TunnelError) => Promise<void>;

/**
 * The calls of `reconnect` that wait for one host. The first attempt that begins after a call settles it: one that was
 * under way may have used the key or the pin that the caller has revoked.
 */
export class Reconnects {
  readonly #tunnels: ReadonlySet<SshTunnel>;
  readonly #drain: Drain;
  readonly #attemptOf = new WeakMap<SshTunnel, number>();
  #attempts = 0;
  #requests: Request[] = [];

  /** `tunnels` has all of the host's that are not yet closed. */
  constructor(tunnels: ReadonlySet<SshTunnel>, drain: Drain) {
    this.#tunnels = tunnels;
    this.#drain = drain;
  }

  get pending(): boolean {
    return this.#requests.length > 0;
  }

  request(drain: DrainLimit): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#requests.push({ lastOldAttempt: this.#attempts, drain, resolve, reject });
    });
  }

  /** An attempt begins. Returns what to call with its outcome. */
  begin(): (outcome: SshTunnel | TunnelError) => void {
    const attempt = ++this.#attempts;
    return (outcome) => {
      if (outcome instanceof TunnelError) {
        this.#fail(attempt, outcome);
        return;
      }
      this.#attemptOf.set(outcome, attempt);
      // It may be lost before it has joined.
      if (outcome.stopped) this.#fail(attempt, outcome.stopped);
      else outcome.onStop((error) => this.#fail(attempt, error));
    };
  }

  /** The tunnel takes dials now. */
  joined(tunnel: SshTunnel): void {
    for (const request of this.#takeSettledBy(this.#attemptOf.get(tunnel) ?? 0))
      request.resolve(this.#drainOld(request));
  }

  failAll(error: TunnelError): void {
    this.#fail(Infinity, error);
  }

  #fail(attempt: number, error: TunnelError): void {
    for (const request of this.#takeSettledBy(attempt)) {
      // A failed login leaves the host its old tunnels. A host that is no longer trusted must not keep them.
      if (error.reason.startsWith('host-key-')) void this.#drainOld(request, error);
      request.reject(error);
    }
  }

  #takeSettledBy(attempt: number): Request[] {
    const settled = this.#requests.filter(({ lastOldAttempt }) => lastOldAttempt < attempt);
    this.#requests = this.#requests.slice(settled.length);
    return settled;
  }

  #drainOld({ lastOldAttempt, drain }: Request, why?: TunnelError): Promise<void> {
    const old = [...this.#tunnels].filter((tunnel) => (this.#attemptOf.get(tunnel) ?? 0) <= lastOldAttempt);
    return this.#drain(old, drain, why);
  }
}
