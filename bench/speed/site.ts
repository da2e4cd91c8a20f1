// Where a sample runs: all on loopback, or with the client on one side of a link, and sshd and the target on the other.
import { startChild } from '../rig/child.js';
import type { Child } from '../rig/child.js';
import type { Network } from '../rig/network.js';
import { startServer } from '../rig/server.js';
import type { Release, Server } from '../rig/server.js';
import { LOOPBACK } from '../rig/sockets.js';
import type { Target } from '../rig/target.js';
import type { ClientName } from './measures.js';
import type { Worker } from './worker.js';

export class Site {
  readonly network: Network | undefined;
  readonly target: Child<Target>;
  /** The address of sshd, as the client sees it. */
  readonly host: string;
  /** The process that each client keeps between samples. */
  readonly workers = new Map<ClientName, Child<Worker>>();
  readonly #servers = new Map<Release, Promise<Server>>();

  constructor(network?: Network) {
    this.network = network;
    this.host = network?.far.address ?? LOOPBACK;
    this.target = startChild<Target>('rig/target.ts', [], network?.far.prefix);
  }

  server(release: Release): Promise<Server> {
    const far = this.network?.far;
    const options = far && { host: far.address, port: 2200 + this.#servers.size, prefix: far.prefix };
    const server = this.#servers.get(release) ?? startServer(release, options);
    this.#servers.set(release, server);
    return server;
  }

  startWorker(flags: string[]): Child<Worker> {
    return startChild<Worker>('speed/worker.ts', flags, this.network?.near.prefix);
  }
}
