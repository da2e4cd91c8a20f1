import type { RequestListener } from 'node:http';
import { nodeHttp } from '../../core/node-http.js';
import { boundListener } from '../../core/dialer.js';
import { codeOf, messageOf } from '../../core/errors.js';
import { printable } from '../../core/text.js';
import type { BoundListener, TunnelPool } from '../../index.js';
import { bind, resolveListen } from '../../proxy/bind.js';
import type { Bind } from '../args/forward-spec.js';
import type { Destination } from '../destinations.js';
import { openListener } from '../forwards/bind.js';
import type { Running } from '../forwards/forward-plan.js';
import type { OpenForwards } from '../forwards/open-forwards.js';
import { prober } from './probe.js';
import { report } from './report.js';

type Answer = [status: number, body: string, type?: string];

/** Loaded on demand: nothing else in the command needs prom-client to be installed. */
async function metricsOf(pool: TunnelPool): Promise<() => Promise<Answer>> {
  try {
    const [{ Registry }, { registerMetrics }] = await Promise.all([
      import('prom-client'),
      import('../../metrics/index.js'),
    ]);
    const registry = new Registry();
    registerMetrics(pool, registry);
    return async () => [200, await registry.metrics(), registry.contentType];
  } catch (error) {
    if (!/MODULE_NOT_FOUND/.test(codeOf(error) ?? '')) throw error;
    const body = '/metrics needs the package prom-client. Install it beside tunnelpool\n';
    return () => Promise.resolve([501, body]);
  }
}

/** Gives nothing while the command can carry traffic. */
function whyNotReady({ pool, signal }: Running, { remote }: OpenForwards): string | undefined {
  if (signal.aborted) return 'shutting down';
  // With --resume a host stays ready while its tunnels wait for a new connection.
  const connected = pool.status().some(({ state, paused, tunnels }) => state === 'ready' && paused < tunnels);
  if (!connected) return 'no destination is connected';
  const unserved = remote.find(({ isServed }) => !isServed);
  return unserved && `no destination listens for ${unserved.label}`;
}

export async function serveStatus(
  running: Running,
  forwards: OpenForwards,
  at: Bind,
  destinations: Destination[],
): Promise<BoundListener> {
  const { args, pool } = running;
  const settings = destinations[0]?.settings ?? new Map<string, string[]>();
  const probes = args.probes.map((probe) => prober(probe, destinations, running));
  const metrics = await metricsOf(pool);
  const answer = async (method: string | undefined, path: string | undefined): Promise<Answer> => {
    if (method !== 'GET' && method !== 'HEAD') return [405, 'use GET\n'];
    if (path === '/healthz') return [200, 'ok\n'];
    if (path === '/metrics') return metrics();
    if (path !== '/readyz') return [404, 'try /healthz, /readyz or /metrics\n'];
    const failures = whyNotReady(running, forwards) ? [] : await Promise.all(probes.map((probe) => probe()));
    // A stop or an outage may have begun meanwhile.
    const problem = whyNotReady(running, forwards) ?? failures.find(Boolean);
    const lines = [problem ?? 'ok', ...pool.status().map(({ name, state }) => `${name}: ${state}`)];
    return [problem === undefined ? 200 : 503, `${lines.map(printable).join('\n')}\n`];
  };
  const handler: RequestListener = (request, response) => {
    void answer(request.method, request.url?.split('?')[0])
      .catch((error: unknown): Answer => {
        report.warn(`--status: ${messageOf(error)}`);
        return [500, 'failed. See the log\n'];
      })
      .then(([status, body, type = 'text/plain; charset=utf-8']) => {
        response.writeHead(status, { 'content-type': type, allow: 'GET, HEAD' }).end(body);
      });
  };
  return openListener('--status', 'status', at, settings, async (listen) => {
    const { address, servers, stop } = await bind(
      () => nodeHttp().createServer(handler),
      await resolveListen(listen),
    );
    const close = (): Promise<void> => {
      stop();
      for (const server of servers) server.closeAllConnections();
      return Promise.resolve();
    };
    return boundListener({ address, close });
  });
}
