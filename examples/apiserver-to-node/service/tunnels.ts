import { readFile } from 'node:fs/promises';
import { isIPv6 } from 'node:net';
import { createPool, knownHosts, TunnelError, type Probe, type TunnelPool } from 'tunnelpool';
import { httpProbe } from 'tunnelpool/http';
import { log } from './log.js';
import type { Nodes } from './node-watch.js';
import type { Options } from './options.js';
import { planFor, rank, type Plan } from './plan.js';

/** Thousands of handshakes at once would share one core, and all miss their deadlines together. */
const NEW_NODES_PER_STEP = 25;
const STEP_MS = 500;
/** The apiserver waits for our answer without a deadline, and a person waits for the apiserver. */
const DIAL_MS = 10_000;

/** Anyone who reaches the status port reads this, so it holds no error's text. The log has that. */
export interface NodeReport {
  name: string;
  /** The state of its tunnel, or `unusable`. */
  state: string;
  since?: Date;
  sockets?: number;
  error?: string;
  /** `ok`, or why the last probe failed. */
  kubelet?: string;
}

function kindOf(error: Error): string {
  if (!(error instanceof TunnelError)) return 'failed';
  return error.phase ? `${error.reason} (${error.phase})` : error.reason;
}

/** A tunnel to each node. */
export class Tunnels {
  readonly pool: TunnelPool;
  #plan: Plan = planFor(new Map(), []);
  #pooled = new Set<string>();
  /** The outcome of each node's last probe. */
  readonly #probed = new Map<string, Error | 'ok'>();
  #nextStep: NodeJS.Timeout | undefined;
  /** The set that the next step applies. */
  #pending: Nodes | undefined;

  constructor(private readonly options: Options) {
    this.pool = createPool({
      hosts: [],
      port: options.sshPort,
      username: options.username,
      // Read for each login. Open tunnels keep theirs, since to replace them would cut streams.
      auth: async ({ signal }) => ({ privateKey: await readFile(options.sshKeyFile, { signal }) }),
      hostKeys: knownHosts({ files: [options.knownHostsFile] }),
      deadlines: { dialMs: DIAL_MS },
      drainMs: options.drainMs,
      healthCheck: { probe: this.#probe, intervalMs: options.probeMs },
      route: (to, hosts) =>
        'host' in to ? rank(to.host, hosts, this.#plan, (node) => this.#cannotForward(node)) : [],
    });
    this.pool.on('state', ({ host, to, error, retryInMs }) => {
      if (to !== 'connecting') log('tunnel', { node: host, state: to, error: error?.message, retryInMs });
    });
    this.pool.on('dial', ({ target, host, error }) => {
      if (error) log('dial-failed', { target, node: host, error: error.message });
    });
  }

  follow(nodes: Nodes): void {
    this.#pending = nodes;
    if (!this.#nextStep) this.#step();
  }

  report(): NodeReport[] {
    const pooled = this.pool.status().map(({ name, state, since, sockets, lastError }) => {
      const probed = this.#probed.get(name);
      const kubelet = probed instanceof Error ? kindOf(probed) : probed;
      return {
        name,
        state,
        since,
        sockets,
        kubelet,
        error: state === 'ready' ? undefined : lastError && kindOf(lastError),
      };
    });
    return [
      ...pooled,
      ...[...this.#plan.unusable].map(([name, error]) => ({ name, state: 'unusable', error })),
    ];
  }

  async close(): Promise<void> {
    clearTimeout(this.#nextStep);
    await this.pool.close({ drainMs: 0 }).catch((error: unknown) => log('cut', { error: String(error) }));
  }

  #step(): void {
    const nodes = this.#pending;
    this.#pending = this.#nextStep = undefined;
    if (!nodes) return;
    const plan = planFor(nodes, this.options.addressTypes);
    for (const [node, error] of plan.unusable) {
      if (this.#plan.unusable.get(node) !== error) log('node-unusable', { node, error });
    }
    this.#plan = plan;

    let room = NEW_NODES_PER_STEP;
    const admitted = [...plan.sshAddresses].filter(([name]) => this.#pooled.has(name) || room-- > 0);
    this.#pooled = new Set(admitted.map(([name]) => name));
    for (const name of this.#probed.keys()) if (!this.#pooled.has(name)) this.#probed.delete(name);
    this.pool.update(admitted.map(([name, host]) => ({ name, host })));

    if (admitted.length < plan.sshAddresses.size) this.#pending = nodes;
    this.#nextStep = setTimeout(() => this.#step(), STEP_MS);
  }

  /** Only silence counts against the tunnel. A new tunnel would not cure a kubelet that is down or unwell. */
  readonly #probe: Probe = async (context) => {
    const address = this.#plan.sshAddresses.get(context.host);
    if (address === undefined) return;
    const url = this.options.probeUrl.replaceAll('{host}', isIPv6(address) ? `[${address}]` : address);
    const outcome = await httpProbe(url)(context).then(
      () => 'ok' as const,
      (error: unknown) => (error instanceof Error ? error : new Error(String(error))),
    );
    if (!this.#pooled.has(context.host)) return;
    if (String(outcome) !== String(this.#probed.get(context.host) ?? 'ok')) {
      log('kubelet', { node: context.host, error: outcome === 'ok' ? undefined : outcome.message });
    }
    this.#probed.set(context.host, outcome);
    context.signal.throwIfAborted();
  };

  #cannotForward(node: string): boolean {
    const probed = this.#probed.get(node);
    return probed instanceof TunnelError && probed.reason === 'target-prohibited';
  }
}
