import type { Duplex } from 'node:stream';
import type { PoolOptions } from 'tunnelpool';
import { LOOPBACK } from '../rig/sockets.js';

/** How to log in to a host. Every client verifies the host's key. */
export interface Login {
  port: number;
  username: string;
  keyFile: string;
  passphrase?: string;
  /** The host's public key: its type, a space, and its base64. */
  hostKey: string;
  /** Lists `hostKey` under the name "bench". */
  knownHostsFile: string;
}

export interface Route extends Login {
  /** The address of sshd. Default: loopback. */
  host?: string;
  targetPort: number;
  /** tunnelpool's options, where they are not its defaults. */
  pool?: Pick<PoolOptions, 'tunnels' | 'hostNoDelay' | 'resume'>;
  /** Has a peer leave Nagle's algorithm on, which on loopback saves it system calls and delayed ACKs. */
  nagle?: boolean;
  /** Has ssh run a command beside its forward, which does for it what `hostNoDelay` does. */
  sshRunsCommand?: boolean;
  /** The path of the program that forward.go makes. */
  goForwarder?: string;
  /** Sets the client up to give a silent tunnel up within about 2 s. */
  impatient?: boolean;
  /** The programs and cipher of the clients that run OpenSSH's ssh. */
  ssh: { program: string; cipher?: string; autossh?: string };
}

export const hostOf = ({ host = LOOPBACK }: Route): string => host;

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
/** The longest wait between attempts, as tunnelpool's is while a dial waits. */
export const PEER_RETRY_S = 7;

export function peerKeepalive({ impatient }: Route): { seconds: number; count: number } {
  return impatient ? { seconds: 1, count: 1 } : { seconds: 5, count: 4 };
}
