import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import type { V1Node } from '@kubernetes/client-node';
import { log } from './log.js';
import type { NodeApi } from './node-api.js';

const MIN_PAUSE_MS = 500;
const MAX_PAUSE_MS = 8000;

/** What the service needs of a Node object. */
export interface NodeFacts {
  addresses: readonly { type: string; address: string }[];
  podCidrs: readonly string[];
  isReady: boolean;
}

/** By name. */
export type Nodes = ReadonlyMap<string, NodeFacts>;

/** Follows the cluster's nodes. Only a whole listing or a watch event changes the set; a failure never does. */
export class NodeWatch {
  /** When the apiserver last confirmed the set, by `performance.now()`. */
  syncedAt: number | undefined;
  failures = 0;
  #nodes = new Map<string, NodeFacts>();
  /** Where the next watch starts. Without it, the nodes are listed first. */
  #version: string | undefined;

  constructor(
    private readonly api: NodeApi,
    private readonly onChange: (nodes: Nodes) => void,
  ) {}

  async run(signal: AbortSignal): Promise<void> {
    let pauseMs = MIN_PAUSE_MS;
    while (!signal.aborted) {
      try {
        this.#version ??= await this.#list(signal);
        await this.api.watch(this.#version, (type, node) => this.#apply(type, node), signal);
        this.syncedAt = performance.now();
        pauseMs = MIN_PAUSE_MS;
      } catch (error) {
        if (signal.reason !== undefined) return;
        this.#version = undefined;
        this.failures++;
        pauseMs = Math.min(pauseMs * 2, MAX_PAUSE_MS);
        log('sync-failed', { error: String(error).slice(0, 500), nodesKept: this.#nodes.size });
      }
      // The jitter keeps replicas from listing in step after an apiserver restart.
      await sleep(pauseMs * (0.5 + Math.random() / 2), undefined, { signal }).catch(() => undefined);
    }
  }

  async #list(signal: AbortSignal): Promise<string> {
    const nodes = new Map<string, NodeFacts>();
    const version = await this.api.list((node) => nodes.set(nameOf(node), factsOf(node)), signal);
    this.#nodes = nodes;
    this.syncedAt = performance.now();
    log('synced', { nodes: nodes.size });
    this.onChange(nodes);
    return version;
  }

  #apply(type: string, node: V1Node): void {
    if (type === 'DELETED') {
      this.#nodes.delete(nameOf(node));
      this.onChange(this.#nodes);
    } else if (type === 'ADDED' || type === 'MODIFIED') {
      const facts = factsOf(node);
      // Nearly every event is a kubelet's heartbeat, which changes none of them.
      if (!isDeepStrictEqual(this.#nodes.get(nameOf(node)), facts)) {
        this.#nodes.set(nameOf(node), facts);
        this.onChange(this.#nodes);
      }
    }
    this.#version = node.metadata?.resourceVersion;
    this.syncedAt = performance.now();
  }
}

function nameOf(node: V1Node): string {
  if (!node.metadata?.name) throw new Error('the apiserver sent a node without a name');
  return node.metadata.name;
}

function factsOf({ spec, status }: V1Node): NodeFacts {
  return {
    addresses: (status?.addresses ?? []).map(({ type, address }) => ({ type, address })),
    podCidrs: spec?.podCIDRs ?? [],
    isReady: (status?.conditions ?? []).some(({ type, status }) => type === 'Ready' && status === 'True'),
  };
}
