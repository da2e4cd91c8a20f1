import { once } from 'node:events';
import http from 'node:http';
import { collectDefaultMetrics, Counter, Gauge, Registry } from 'prom-client';
import { registerMetrics } from 'tunnelpool/metrics';
import { log } from './log.js';
import type { NodeWatch } from './node-watch.js';
import type { NodeReport, Tunnels } from './tunnels.js';

/** Serves /livez, /readyz, /metrics and /nodes. */
export async function serveStatus(
  at: { host: string; port: number },
  tunnels: Tunnels,
  watch: NodeWatch,
  stopping: AbortSignal,
): Promise<http.Server> {
  const registry = metricsOf(tunnels, watch);

  // A stale node list does not make a replica unready: its tunnels work, and every replica would go at once.
  const whyUnready = (): string | undefined => {
    if (stopping.aborted) return 'stopping';
    if (watch.syncedAt === undefined) return 'the nodes have not been listed yet';
    return tunnels.pool.status().some(({ state }) => state === 'ready') ? undefined : 'no tunnel is ready';
  };

  const answer = async (path: string | undefined): Promise<[status: number, body: string, type?: string]> => {
    switch (path) {
      case '/livez':
        return [200, 'ok\n'];
      case '/readyz': {
        const why = whyUnready();
        return [why ? 503 : 200, `${why ?? 'ok'}\n`];
      }
      case '/metrics':
        return [200, await registry.metrics(), registry.contentType];
      case '/nodes':
        return [200, `${JSON.stringify(tunnels.report(), undefined, 2)}\n`, 'application/json'];
      default:
        return [404, 'try /livez, /readyz, /metrics or /nodes\n'];
    }
  };

  const server = http.createServer((request, response) => {
    answer(request.url?.split('?')[0]).then(
      ([status, body, type = 'text/plain']) => response.writeHead(status, { 'Content-Type': type }).end(body),
      (error: unknown) => {
        log('status-failed', { error: String(error) });
        response.writeHead(500).end('failed. See the log\n');
      },
    );
  });
  await once(server.listen(at), 'listening');
  return server;
}

function metricsOf(tunnels: Tunnels, watch: NodeWatch): Registry {
  const registry = new Registry();
  collectDefaultMetrics({ register: registry });
  registerMetrics(tunnels.pool, registry);

  const gauge = (name: string, help: string, read: () => number): Gauge =>
    new Gauge({
      name,
      help,
      registers: [registry],
      collect() {
        this.set(read());
      },
    });
  const count = (test: (node: NodeReport) => boolean): number => tunnels.report().filter(test).length;
  gauge(
    'egress_seconds_since_sync',
    'Seconds since the apiserver last confirmed the set of nodes, or since the start if it never has.',
    () => (performance.now() - (watch.syncedAt ?? 0)) / 1000,
  );
  gauge('egress_down_nodes', 'Nodes whose tunnel is down.', () =>
    count(({ state }) => state === 'connecting' || state === 'backoff'),
  );
  gauge('egress_unusable_nodes', 'Nodes without a usable address.', () =>
    count(({ state }) => state === 'unusable'),
  );
  gauge('egress_failing_kubelets', 'Nodes whose last kubelet probe failed.', () =>
    count(({ kubelet = 'ok' }) => kubelet !== 'ok'),
  );
  new Counter({
    name: 'egress_sync_failures_total',
    help: 'Listings and watches of the nodes that failed.',
    registers: [registry],
    collect() {
      this.reset();
      this.inc(watch.failures);
    },
  });
  return registry;
}
