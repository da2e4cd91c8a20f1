import type { EventEmitter } from 'node:events';
import type { Address, Endpoint } from '../core/address.js';
import type { CloseOptions, Dialer, DialOptions, Probe } from '../core/dialer.js';
import type { HostState, TunnelError } from '../core/errors.js';
import type { HostKey } from '../core/host-key.js';
import type { TunnelSocket } from '../socket/tunnel-socket.js';
import type { Host, PhasesMs, Remote, Resume, TunnelOptions, WindowLimits } from '../ssh/types.js';

export interface PoolOptions extends TunnelOptions {
  /** May be empty until the first `update`. */
  hosts: Host[];
  /** Lets sockets, commands and listeners outlive their connection. It runs a Python program on the host. Default: false. */
  resume?: Resume;
  /**
   * Defaults: 250 ms, 30 s, 2, 0.2 and 10 s. While a dial waits for an unreachable host, attempts are at most 7 s apart,
   * unless you set `initialMs`, `maxMs` or `factor`.
   */
  backoff?: { initialMs?: number; maxMs?: number; factor?: number; jitter?: number; resetAfterMs?: number };
  /**
   * Defaults: 60 s, 5 s and 3 failures in a row. A probe's sockets are closed after it. One that was only stuck behind other
   * traffic does not count.
   */
  healthCheck?: {
    probe: Probe;
    intervalMs?: number;
    timeoutMs?: number;
    failures?: number;
    /** No host is evicted while this many or fewer are ready. Default: 0. */
    minReady?: number;
  };
  /** The names of the hosts that may carry a dial, best first. It must not modify `hosts`. */
  route?: (to: { host: string; port: number } | { path: string }, hosts: readonly HostStatus[]) => string[];
  /** How many tunnels each host has. It opens another when all that it has are full or carry bulk traffic. */
  tunnels?: {
    /** Default: 1. */
    min?: number;
    /** Default: 4 on OpenSSH and Dropbear, and `min` if that is larger or the server is another. */
    max?: number;
    /** A tunnel past `min` closes after this long with no socket. Default: 60 s. */
    idleMs?: number;
  };
  /** How long an open, and then a ping, may go unanswered before a dial races. 250 ms, or three round trips. */
  hedgeMs?: number;
  /** As in the options of `close`, for every drain of the pool. */
  drainMs?: number;
  limits?: WindowLimits & {
    /** Default: 4,096. Further dials go to another host, or wait. */
    socketsPerHost?: number;
    /** Default: 10,000. Past it, the dials for the most backed-up hosts fail as `overloaded`. */
    waitingDials?: number;
  };
}

export interface HostStatus {
  name: string;
  state: HostState;
  since: Date;
  /** In a row. It returns to 0 after `backoff.resetAfterMs` of uptime. */
  failures: number;
  sockets: number;
  /** How many tunnels take its dials. */
  tunnels: number;
  /** With `resume`: how many of its tunnels wait for a new connection, and how often one has gone on after a pause. */
  paused: number;
  resumes: number;
  rttMs?: number;
  lastError?: TunnelError;
  retryAt?: Date;
}

export interface PoolEvents {
  state: { host: string; from: HostState; to: HostState; error?: TunnelError; retryInMs?: number };
  /** An attempt has ended. `phasesMs` has the phases that it completed. */
  attempt: { host: string; phasesMs: PhasesMs; error?: TunnelError };
  /** A tunnel has opened or closed. `sockets` is how many it cut, commands included. An orderly close has no `error`. */
  tunnel: { host: string; open: boolean; error?: TunnelError; sockets: number };
  /** With `resume`: a tunnel has lost its connection, for this `error`, or goes on. */
  pause: { host: string; paused: boolean; error?: TunnelError };
  /** A dial has ended. */
  dial: { target: string; host?: string; ms: number; error?: Error };
  /** A remote listener was granted, lost or refused. Once it exists, `address` is that listener's own object. */
  listener: { host: string; address: Endpoint; listening: boolean; error?: TunnelError };
}

/** A pool's events. It has no `error` event. */
export interface PoolEmitter extends EventEmitter {
  on<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this;
  once<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this;
  off<Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void): this;
}

/** A set of hosts, each kept connected. */
export interface TunnelPool extends PoolEmitter, Dialer, AsyncDisposable {
  /** With `hosts`, only the hosts of these names may carry it. */
  dial(to: Address, options?: DialOptions & { hosts?: string[] }): Promise<TunnelSocket>;
  /** One host by its name. This outlives reconnects, and so do its listeners. An unknown name's calls fail with `no-host`. */
  host(name: string): Remote;
  /**
   * Adds new hosts and drains missing ones, matched by name. It replaces a host whose address, user or jump host has changed,
   * and drains the tunnels that a new `hostKeys` refuses. It throws after `close`.
   */
  update(hosts: Host[]): void;
  /**
   * Logs in to a host anew, and then drains its older tunnels. If the login fails, this rejects and they stay, unless
   * it was the host's key that was refused.
   */
  reconnect(name: string, options?: CloseOptions): Promise<void>;
  /**
   * As `update`, but the sockets of a host that leaves run to their end. For the command's reload.
   * @internal
   */
  updateWithoutCut(hosts: Host[]): void;
  /**
   * As `reconnect`, but the older tunnels keep their sockets and listeners, and close with the last.
   * @internal
   */
  reconnectWithoutCut(name: string): Promise<void>;
  /** Waits for `count` hosts (1), for up to `timeoutMs` (`deadlines.dialMs`). */
  ready(options?: { count?: number; signal?: AbortSignal; timeoutMs?: number }): Promise<void>;
  status(): HostStatus[];
  /** Rejects with `lost` if written bytes stay undelivered. */
  close(options?: CloseOptions): Promise<void>;
}

/**
 * `username`, `auth` and `hostKeys` have no default, and `allowAddress` is `isPublicAddress`. `limits.waitingDials` counts
 * for each id, and `limits.socketsPerHost` for each of its logins.
 */
export interface OnDemandPoolOptions extends Omit<PoolOptions, 'hosts' | 'route' | 'healthCheck'> {
  /** How many ids may have a host at one time. Default: 1,000. */
  maxHosts?: number;
  /** A host leaves after this long with no socket, command or listener. Default: 5 minutes. */
  idleMs?: number;
}

export interface CheckOptions {
  /** Also connects from the host to this address. */
  target?: Address;
  /** Gives the check up, which then rejects with the signal's reason. */
  signal?: AbortSignal;
  /** For the whole check. Default: `deadlines.dialMs`. */
  timeoutMs?: number;
}

export interface CheckResult {
  /** The host's name. It is empty if the settings are bad. */
  destination: string;
  ok: boolean;
  /** These three are filled in after a login. */
  phasesMs: PhasesMs;
  serverVersion?: string;
  fingerprint?: string;
  /** The key that was refused, or else that of a host which let us in. `pinnedHostKeys` takes it, also from JSON. */
  hostKey?: HostKey;
  /** It has `ms` if it was reached. */
  target?: { address: string; ms?: number };
  error?: Pick<TunnelError, 'reason' | 'code' | 'retryable' | 'message' | 'option'> &
    Partial<Pick<TunnelError, 'phase'>>;
}

/** Hosts that connect when they are called, one for each id. */
export interface OnDemandPool extends PoolEmitter, AsyncDisposable {
  /**
   * Connects nothing, and the pool keeps nothing. Calls with one id share tunnels if their address, user, jump hosts and
   * credential are the same, and their own `hostKeys` accepts the host.
   */
  host(id: string, host: Host): Remote;
  /**
   * Logs in once, on a tunnel of its own, and resolves for every failure. Without `hostKeys` it sends no credential, and
   * fails with `host-key-unknown` and the `hostKey` to confirm.
   */
  check(host: Host, options?: CheckOptions): Promise<CheckResult>;
  /** Fails the id's waiting calls, closes its listeners, and drains its sockets. A later call connects anew. */
  evict(id: string, options?: CloseOptions): Promise<void>;
  /** The hosts that hold a place. `name` is the id. */
  status(): HostStatus[];
  /** Rejects with `lost` if written bytes stay undelivered. */
  close(options?: CloseOptions): Promise<void>;
}
