import { createServer, type RequestListener } from 'node:http';
import type { Endpoint } from '../../core/address.js';
import { boundListener } from '../../core/dialer.js';
import { codeOf, messageOf } from '../../core/errors.js';
import { printable } from '../../core/text.js';
import type { BoundListener, TunnelPool } from '../../index.js';
import { bind, resolveListen } from '../../proxy/bind.js';
import { report } from './report.js';

interface Answer {
  status: number;
  body: string;
  type?: string;
}

const REQUEST_MS = 10_000;

/** Loaded on demand: nothing else in the command needs prom-client to be installed. */
async function metricsOf(pool: TunnelPool): Promise<() => Promise<Answer>> {
  try {
    const [{ Registry }, { registerMetrics }] = await Promise.all([
      import('prom-client'),
      import('../../metrics/index.js'),
    ]);
    const registry = new Registry();
    registerMetrics(pool, registry);
    return async () => ({ status: 200, body: await registry.metrics(), type: registry.contentType });
  } catch (error) {
    if (!/MODULE_NOT_FOUND/.test(codeOf(error) ?? '')) throw error;
    const body = '/metrics needs the package prom-client. Install it beside tunnelpool\n';
    return () => Promise.resolve({ status: 501, body });
  }
}

/** `whyNotReady` gives nothing while the command can carry traffic. */
export async function statusHandler(
  pool: TunnelPool,
  whyNotReady: () => string | undefined,
): Promise<RequestListener> {
  const metrics = await metricsOf(pool);
  const answer = async (method: string | undefined, path: string | undefined): Promise<Answer> => {
    if (method !== 'GET' && method !== 'HEAD') return { status: 405, body: 'use GET\n' };
    if (path === '/healthz') return { status: 200, body: 'ok\n' };
    if (path === '/metrics') return metrics();
    if (path !== '/readyz') return { status: 404, body: 'try /healthz, /readyz or /metrics\n' };
    const problem = whyNotReady();
    const lines = [problem ?? 'ok', ...pool.status().map(({ name, state }) => `${name}: ${state}`)];
    return { status: problem === undefined ? 200 : 503, body: `${lines.map(printable).join('\n')}\n` };
  };
  return (request, response) => {
    void answer(request.method, request.url?.split('?')[0])
      .catch((error: unknown): Answer => {
        report.warn(`--status: ${messageOf(error)}`);
        return { status: 500, body: 'failed. See the log\n' };
      })
      .then(({ status, body, type = 'text/plain; charset=utf-8' }) => {
        response.writeHead(status, { 'content-type': type, allow: 'GET, HEAD' }).end(body);
      });
  };
}

export async function serveStatus(handler: RequestListener, at: Endpoint): Promise<BoundListener> {
  const options = { headersTimeout: REQUEST_MS, requestTimeout: REQUEST_MS };
  const bound = await bind(() => createServer(options, handler), await resolveListen(at));
  return boundListener({
    address: bound.address,
    close() {
      bound.stop();
      for (const server of bound.servers) server.closeAllConnections();
      return Promise.resolve();
    },
  });
}
