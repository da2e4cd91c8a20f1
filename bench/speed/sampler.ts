// Takes one sample at a time: sets up its link and target, has its client's process work, and clears up.
import { join } from 'node:path';
import { buildGo } from '../../test/fixtures/go.js';
import type { Route } from '../clients/client.js';
import type { Child } from '../rig/child.js';
import type { Network } from '../rig/network.js';
import { ROOT } from '../rig/paths.js';
import type { Release, Server } from '../rig/server.js';
import { LOOPBACK } from '../rig/sockets.js';
import { within } from '../rig/time.js';
import { keeperCost } from './keeper-cost.js';
import { MEASURES, OURS, PEERS } from './measures.js';
import type { ClientName, Measure } from './measures.js';
import type { Profile } from './profile.js';
import { Site } from './site.js';
import type { Worker } from './worker.js';
import type { Figures } from './workloads/index.js';

const CIPHERS = [
  'aes128-gcm@openssh.com',
  'aes256-gcm@openssh.com',
  'aes128-ctr',
  'chacha20-poly1305@openssh.com',
];
const PATIENCE_MS = 60_000;

export interface Order {
  release: Release;
  client: ClientName;
  measure: Measure;
  onProfile?: (profile: Profile) => void;
}

export class Sampler {
  /** The fastest cipher of each server's own ssh. */
  readonly ciphers = new Map<Release, string>();
  readonly #scale: number;
  readonly #heapMib: number;
  readonly #loopback = new Site();
  readonly #linked: Site | undefined;
  /** Whether a peer does better with Nagle's algorithm on, for each measure. */
  readonly #nagle = new Map<string, boolean>();

  /** `scale` multiplies the time of every sample. */
  constructor(scale: number, heapMib: number, network: Network | undefined) {
    this.#heapMib = heapMib;
    this.#scale = scale;
    this.#linked = network && new Site(network);
  }

  server(release: Release): Promise<Server> {
    return this.#loopback.server(release);
  }

  /** On loopback, a peer's first sample of a measure is the better of two, and it keeps the setting that won. */
  async sample(order: Order): Promise<Figures> {
    const { client, measure, release } = order;
    if (client === 'ssh' && !this.ciphers.has(release)) await this.#pickCipher(release);
    const [{ figure, better, title }] = measure.rows;
    const key = `${client} ${title}`;
    // On a link, Nagle's algorithm would hold window adjustments and requests for a round trip.
    const hasChoice = PEERS.includes(client) && !measure.link && !measure.memory && this.#scale >= 1;
    if (!hasChoice || this.#nagle.has(key)) return this.#sampleWith(order, this.#nagle.get(key) ?? false);
    const [off, on] = [await this.#sampleWith(order, false), await this.#sampleWith(order, true)];
    const nagle = (on[figure] ?? NaN) > (off[figure] ?? NaN) === (better === 'higher');
    this.#nagle.set(key, nagle);
    return nagle ? on : off;
  }

  async #sampleWith(order: Order, nagle: boolean): Promise<Figures> {
    const { client, measure } = order;
    const site = measure.link ? this.#linked : this.#loopback;
    if (!site) throw new Error('this measure needs network namespaces');
    const worker = await (measure.memory ? this.#start(site, client) : this.#keptWorker(site, order));
    try {
      return await this.#run(site, worker, order, nagle);
    } catch (error) {
      if (!measure.memory) site.workers.delete(client);
      await worker.stop();
      throw error;
    } finally {
      if (measure.memory) await worker.stop();
    }
  }

  async #start(site: Site, client: ClientName): Promise<Child<Worker>> {
    const wantsBinding = client !== 'no-binding';
    const worker = site.startWorker(wantsBinding ? [] : ['--no-addons']);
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
  async #keptWorker(site: Site, { client, release }: Order): Promise<Child<Worker>> {
    let worker = site.workers.get(client);
    if (worker) return worker;
    worker = await this.#start(site, client);
    for (const measure of site.network ? [] : [MEASURES.parallel, MEASURES.download, MEASURES.upload])
      await this.#run(site, worker, { client, release, measure: { ...measure, seconds: 0.1 } }, false);
    site.workers.set(client, worker);
    return worker;
  }

  async #pickCipher(release: Release): Promise<void> {
    const order = { client: 'ssh', release, measure: { ...MEASURES.download, seconds: 0.5 } } as const;
    let fastest = { cipher: '', speed: -1 };
    for (const cipher of this.#scale < 1 ? CIPHERS : [...CIPHERS, ...CIPHERS]) {
      this.ciphers.set(release, cipher);
      const { speed = 0 } = await this.#sampleWith(order, false);
      if (speed > fastest.speed) fastest = { cipher, speed };
    }
    this.ciphers.set(release, fastest.cipher);
  }

  async #route(site: Site, { client, release, measure }: Order): Promise<Route> {
    const server = await site.server(release);
    return {
      ...server.login,
      ...measure.options,
      host: site.host,
      targetPort: await site.target.call('listen', client === 'direct' ? site.host : LOOPBACK),
      ssh: { program: server.ssh, cipher: this.ciphers.get(release) },
      goForwarder: client === 'go' ? await buildGo(join(ROOT, 'bench/clients/forward.go')) : undefined,
    };
  }

  async #run(site: Site, worker: Child<Worker>, order: Order, nagle: boolean): Promise<Figures> {
    const { client, measure, onProfile } = order;
    const ms = measure.seconds * 1000 * this.#scale;
    const warmUpSeconds = (OURS.includes(client) && measure.poolWarmUpSeconds) || measure.warmUpSeconds;
    const warmUpMs = (warmUpSeconds ?? 0) * 1000 * Math.min(1, this.#scale);
    const job = { client, route: { ...(await this.#route(site, order)), nagle }, workload: measure.workload };
    if (measure.link) await site.network?.shape(measure.link);
    try {
      if (onProfile) await worker.call('startProfile');
      const sampling = worker.call('sample', { ...job, warmUpMs, ms });
      const figures = await within(warmUpMs + ms + PATIENCE_MS, 'the sample', sampling);
      onProfile?.(await worker.call('stopProfile'));
      if (measure.ofKeeper) return await keeperCost((await site.server(order.release)).sshd, ms);
      // A backlog would take long to drain, and its process is not used again.
      if (!measure.memory) await within(PATIENCE_MS, 'closing', worker.call('closeAll'));
      return figures;
    } finally {
      await site.target.call('reset');
      // What sshd still had to send would crowd the next sample's link.
      if (site.network) await (await site.server(order.release)).sshd.restart();
    }
  }
}
