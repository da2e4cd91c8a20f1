// Takes one sample at a time: sets up its link and target, has its client's process work, and clears up.
import type { Route } from '../clients/client.js';
import { startChild } from '../rig/child.js';
import type { Child } from '../rig/child.js';
import type { Link } from '../rig/link.js';
import type { Server } from '../rig/server.js';
import type { Target } from '../rig/target.js';
import { within } from '../rig/time.js';
import { MEASURES } from './measures.js';
import type { ClientName, Measure } from './measures.js';
import type { Profile } from './profile.js';
import type { Worker } from './worker.js';
import type { Figures } from './workloads.js';

const CIPHERS = [
  'aes128-gcm@openssh.com',
  'aes256-gcm@openssh.com',
  'aes128-ctr',
  'chacha20-poly1305@openssh.com',
];
const PATIENCE_MS = 60_000;

export class Sampler {
  /** The fastest cipher of each server's own ssh. */
  readonly ciphers = new Map<Server, string>();
  readonly #scale: number;
  readonly #heapMib: number;
  readonly #target = startChild<Target>('rig/target.ts');
  readonly #link = startChild<Link>('rig/link.ts');
  readonly #workers = new Map<ClientName, Child<Worker>>();

  /** `scale` multiplies the time of every sample. */
  constructor(scale: number, heapMib: number) {
    this.#heapMib = heapMib;
    this.#scale = scale;
  }

  async sample(
    server: Server,
    client: ClientName,
    measure: Measure,
    onProfile?: (profile: Profile) => void,
  ): Promise<Figures> {
    if (client === 'ssh' && !this.ciphers.has(server)) await this.#pickCipher(server);
    const worker = measure.memory ? await this.#start(client) : await this.#warmWorker(server, client);
    try {
      return await this.#run(worker, server, client, measure, onProfile);
    } catch (error) {
      this.#workers.delete(client);
      await worker.stop();
      throw error;
    } finally {
      if (measure.memory) await worker.stop();
    }
  }

  async #start(client: ClientName): Promise<Child<Worker>> {
    const wantsBinding = client !== 'no-binding';
    const worker = startChild<Worker>('speed/worker.ts', wantsBinding ? [] : ['--no-addons']);
    await worker.call('holdHeap', this.#heapMib);
    if ((await worker.call('hasBinding')) === wantsBinding) return worker;
    await worker.stop();
    throw new Error(
      wantsBinding
        ? "ssh2's native binding is missing. Install a C++ compiler and run `npm rebuild ssh2`."
        : "ssh2's native binding loaded in spite of --no-addons",
    );
  }

  /** A client keeps its process from sample to sample, so that its code is compiled as in a running service. */
  async #warmWorker(server: Server, client: ClientName): Promise<Child<Worker>> {
    let worker = this.#workers.get(client);
    if (worker) return worker;
    worker = await this.#start(client);
    for (const measure of [MEASURES.parallel, MEASURES.download, MEASURES.upload])
      await this.#run(worker, server, client, { ...measure, seconds: 0.1 });
    this.#workers.set(client, worker);
    return worker;
  }

  async #pickCipher(server: Server): Promise<void> {
    const worker = await this.#warmWorker(server, 'ssh');
    let fastest = { cipher: '', speed: -1 };
    for (const cipher of [...CIPHERS, ...CIPHERS]) {
      this.ciphers.set(server, cipher);
      const { speed = 0 } = await this.#run(worker, server, 'ssh', { ...MEASURES.download, seconds: 0.5 });
      if (speed > fastest.speed) fastest = { cipher, speed };
    }
    this.ciphers.set(server, fastest.cipher);
  }

  async #route(server: Server, client: ClientName, { link }: Measure): Promise<Route> {
    const route: Route = {
      ...server.login,
      targetPort: await this.#target.call('listen'),
      ssh: { program: server.ssh, cipher: this.ciphers.get(server) },
    };
    const far = client === 'direct' ? 'targetPort' : 'port';
    if (link) route[far] = await this.#link.call('open', route[far], link);
    return route;
  }

  async #run(
    worker: Child<Worker>,
    server: Server,
    client: ClientName,
    measure: Measure,
    onProfile?: (profile: Profile) => void,
  ): Promise<Figures> {
    const seconds = client === 'tunnelpool' ? measure.seconds : (measure.peerSeconds ?? measure.seconds);
    const ms = seconds * 1000 * this.#scale;
    const warmUpMs = (measure.warmUpSeconds ?? 0) * 1000 * Math.min(1, this.#scale);
    const job = { client, route: await this.#route(server, client, measure), workload: measure.workload };
    try {
      if (onProfile) await worker.call('startProfile');
      const figures = await within(
        ms + PATIENCE_MS,
        'the sample',
        worker.call('sample', { ...job, warmUpMs, ms }),
      );
      onProfile?.(await worker.call('stopProfile'));
      // A backlog would take long to drain, and its process is not used again.
      if (!measure.memory) await within(PATIENCE_MS, 'closing', worker.call('closeAll'));
      return figures;
    } finally {
      await Promise.all([this.#target.call('reset'), this.#link.call('reset')]);
    }
  }
}
