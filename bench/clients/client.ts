import type { Duplex } from 'node:stream';

/** How to log in to a host. Every client verifies the host's key. */
export interface Login {
  port: number;
  username: string;
  keyFile: string;
  /** The host's public key: its type, a space, and its base64. */
  hostKey: string;
  /** Lists `hostKey` under the name "bench". */
  knownHostsFile: string;
}

export interface Route extends Login {
  targetPort: number;
  /** The programs and cipher of the clients that run OpenSSH's ssh. */
  ssh: { program: string; cipher?: string; autossh?: string };
}

/** One tunnel of one of the compared clients. */
export interface Client {
  dial: () => Promise<Duplex>;
  close: () => Promise<void>;
  /** Other processes whose CPU and memory count as this client's. */
  pids: number[];
}

/** Resolves when the tunnel is ready. */
export type Open = (route: Route) => Promise<Client>;

/** The peers get tunnelpool's default patience: an attempt's deadline, and a keepalive that gives up as soon. */
export const PEER_READY_TIMEOUT_S = 10;
export const PEER_KEEPALIVE_S = 5;
export const PEER_KEEPALIVE_COUNT = 4;
