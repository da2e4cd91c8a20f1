import { Agent } from 'node:http';
import type { RequestOptions } from 'node:https';
import { setTimeout as sleep } from 'node:timers/promises';
import { CoreV1Api, type KubeConfig, Watch, type V1Node } from '@kubernetes/client-node';
import { TokenFileConfig } from './token-file-config.js';

const PAGE_NODES = 500;
const WATCH_SECONDS = 60;
/** How long the apiserver may take over a page, or overrun the end of a watch. */
const PATIENCE_MS = 20_000;
/** A watch that ends sooner, with no event, has confirmed nothing. */
const MIN_WATCH_MS = 1000;

/** The client's requests have no deadline, and a watch cannot be aborted before its headers arrive. */
class SeverableConfig extends TokenFileConfig {
  /** The client makes an agent for each request, and we send one request at a time. */
  #agent: unknown;

  override async applyToHTTPSOptions(options: RequestOptions): Promise<void> {
    await super.applyToHTTPSOptions(options);
    this.#agent = options.agent;
  }

  override async applySecurityAuthentication(
    request: Parameters<KubeConfig['applySecurityAuthentication']>[0],
  ): Promise<void> {
    await super.applySecurityAuthentication(request);
    this.#agent = request.getAgent();
  }

  sever(): void {
    if (this.#agent instanceof Agent) this.#agent.destroy();
  }
}

/** The two requests that the service makes of the apiserver. Each ends, whatever the apiserver does. */
export class NodeApi {
  readonly #config = new SeverableConfig();
  readonly #core: CoreV1Api;

  constructor(
    kubeconfig: string | undefined,
    private readonly patienceMs = PATIENCE_MS,
    private readonly watchSeconds = WATCH_SECONDS,
  ) {
    // Not loadFromDefault(), which would take whatever cluster ~/.kube/config happens to name.
    if (kubeconfig !== undefined) this.#config.loadFromFile(kubeconfig);
    else if (process.env.KUBERNETES_SERVICE_HOST) this.#config.loadFromCluster();
    else throw new Error('--kubeconfig is required outside a pod');
    this.#core = this.#config.makeApiClient(CoreV1Api);
  }

  /** Hands over every node, page by page, and gives the version to watch from. */
  async list(onNode: (node: V1Node) => void, signal: AbortSignal): Promise<string> {
    let next: string | undefined;
    for (;;) {
      const request = this.#core.listNode({ limit: PAGE_NODES, _continue: next });
      const { kind, items, metadata } = await this.#within(this.patienceMs, signal, request);
      if (kind !== 'NodeList' || !Array.isArray(items) || !metadata?.resourceVersion) {
        throw new Error('the answer is not a list of nodes');
      }
      for (const node of items) onNode(node);
      next = metadata._continue;
      if (!next) return metadata.resourceVersion;
    }
  }

  /** Hands over each change after `version`, until the apiserver ends the watch. */
  async watch(
    version: string,
    onEvent: (type: string, node: V1Node) => void,
    signal: AbortSignal,
  ): Promise<void> {
    const query = { resourceVersion: version, allowWatchBookmarks: true, timeoutSeconds: this.watchSeconds };
    const startedAt = performance.now();
    let events = 0;
    const ended = new Promise<void>((resolve, reject) => {
      let isBroken = false;
      const onLine = (type: string, object: V1Node & { message?: string }): void => {
        // The client swallows what its callback throws.
        try {
          if (isBroken) return;
          if (type === 'ERROR') throw new Error(`the watch failed: ${object.message ?? 'no reason given'}`);
          events++;
          onEvent(type, object);
        } catch (error) {
          isBroken = true;
          reject(error);
        }
      };
      const onDone = (error: Error | null): void => (error ? reject(error) : resolve());
      new Watch(this.#config).watch('/api/v1/nodes', query, onLine, onDone).catch(reject);
    });
    await this.#within(this.watchSeconds * 1000 + this.patienceMs, signal, ended);
    // The client skips every line that is not JSON, so any 200, such as a proxy's own page, ends this way.
    if (events === 0 && performance.now() - startedAt < MIN_WATCH_MS) {
      throw new Error('the watch ended at once, with no event');
    }
  }

  async #within<T>(ms: number, signal: AbortSignal, request: Promise<T>): Promise<T> {
    const over = new AbortController();
    const cut = sleep(ms, undefined, { signal: over.signal }).then(() => {
      throw new Error(`no full answer from the apiserver within ${ms} ms`);
    });
    signal.addEventListener('abort', () => over.abort(), { signal: over.signal });
    try {
      return await Promise.race([request, cut]);
    } finally {
      over.abort();
      this.#config.sever();
    }
  }
}
