import { once } from 'node:events';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { createPool, TunnelError, type PoolOptions, type TunnelPool } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { print } from './timeline.js';

const REQUEST_MS = 5000;

interface Kubelet {
  url: URL;
  agent: http.Agent;
}

interface Answer {
  status: number;
  body: Buffer | string;
  /** The node whose tunnel carried it. */
  via?: string;
}

/** Answers `GET /nodes/<name>` with what that node's kubelet says, and names the tunnel in `X-Via`. */
export class Apiserver implements AsyncDisposable {
  readonly pool: TunnelPool;
  readonly #kubelets = new Map<string, Kubelet>();
  readonly #lastFailure = new Map<string, string>();
  readonly #server = http.createServer((request, response) => {
    void this.#answer(request.url ?? '').then(({ status, body, via }) => {
      response.writeHead(status, via === undefined ? {} : { 'X-Via': encodeURIComponent(via) }).end(body);
    });
  });

  static async start(kubeletUrl: string, options: PoolOptions): Promise<Apiserver> {
    const apiserver = new Apiserver(kubeletUrl, options);
    await once(apiserver.#server.listen(0, '127.0.0.1'), 'listening');
    return apiserver;
  }

  private constructor(kubeletUrl: string, options: PoolOptions) {
    const nodes = options.hosts.map((host) => {
      const [name, address] = typeof host === 'string' ? [host, host] : [host.name ?? host.host, host.host];
      return { name, url: urlFor(kubeletUrl, address) };
    });
    // The dial gives up before the request does, so that the error says why there was no tunnel.
    this.pool = createPool({ ...options, deadlines: { dialMs: REQUEST_MS - 1000, ...options.deadlines } });
    for (const { name, url } of nodes) {
      // The pool prefers the node that has the target's address, and takes another while that one is down.
      // A fixed address such as 127.0.0.1 means something else on each node, so it is pinned to its own.
      const dialer = kubeletUrl.includes('{host}') ? this.pool : this.pool.host(name);
      // Without keep-alive each request dials, which shows where the pool routes at that moment.
      this.#kubelets.set(name, { url, agent: httpAgent(dialer, { keepAlive: false }) });
    }
  }

  get nodes(): string[] {
    return [...this.#kubelets.keys()];
  }

  urlOf(node: string): string {
    const { port } = this.#server.address() as AddressInfo;
    return `http://127.0.0.1:${port}/nodes/${encodeURIComponent(node)}`;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#server.close().closeAllConnections();
    // It rejects if a request to a dead node was under way, whose client has been cut off already.
    await this.pool.close({ drainMs: 500 }).catch(() => {});
  }

  async #answer(path: string): Promise<Answer> {
    const [node, kubelet] =
      [...this.#kubelets].find(([name]) => path === `/nodes/${encodeURIComponent(name)}`) ?? [];
    if (node === undefined || !kubelet) return { status: 404, body: 'no such node' };
    try {
      return await get(kubelet).catch((error: unknown) => {
        // A request that was on a tunnel when it died is an error, never a short answer. A GET is safe to repeat.
        if ((error as NodeJS.ErrnoException).code === 'ECONNRESET') return get(kubelet);
        throw error;
      });
    } catch (error) {
      const { name, message } = error as Error;
      if (name === 'AbortError') return { status: 504, body: `no answer within ${REQUEST_MS} ms` };
      // An error's text is for whoever runs the server, and not for its clients.
      if (this.#lastFailure.get(node) !== message) print(node, message);
      this.#lastFailure.set(node, message);
      return { status: 502, body: error instanceof TunnelError ? error.reason : 'the request failed' };
    }
  }
}

function urlFor(template: string, destination: string): URL {
  const host = URL.parse(`ssh://${destination}`)?.hostname;
  if (!host) throw new Error(`"${destination}" is not [user@]host[:port]. Put IPv6 in brackets`);
  const url = URL.parse(template.replaceAll('{host}', host));
  if (url?.protocol !== 'http:') throw new Error(`--kubelet-url "${template}" is not an http:// URL`);
  return url;
}

async function get({ url, agent }: Kubelet): Promise<Answer> {
  const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
    http.get(url, { agent, signal: AbortSignal.timeout(REQUEST_MS) }, resolve).on('error', reject);
  });
  const { via } = response.socket as { via?: string };
  return { status: response.statusCode ?? 502, via, body: await buffer(response) };
}
