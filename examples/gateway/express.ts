// A reverse proxy on Express and http-proxy-middleware. The middleware's default error handler ends a cut download
// cleanly, so this has its own.
import http, { type IncomingMessage, STATUS_CODES } from 'node:http';
import type { Socket } from 'node:net';
import { finished } from 'node:stream';
import express from 'express';
import { createProxyMiddleware } from 'http-proxy-middleware';
import { TunnelError, type TunnelPool } from 'tunnelpool';
import { httpAgent, httpsAgent } from 'tunnelpool/http';

/** Whether a request may be sent again. */
const isSafe = ({ method = '', headers }: IncomingMessage): boolean =>
  ['GET', 'HEAD', 'OPTIONS'].includes(method) &&
  !headers['transfer-encoding'] &&
  !Number(headers['content-length']);

function reset({ socket }: IncomingMessage): void {
  try {
    socket.resetAndDestroy();
  } catch {
    socket.destroy(); // A TLS or unix socket has no reset.
  }
}

/**
 * A server that passes requests and WebSockets on to `upstream`, which may stay silent for `idleMs`:
 *
 *     createGateway(pool, new URL('http://api.internal:8080')).listen(8080);
 *
 * If a tunnel falls silent, this retries only after the pool's `keepalive.replacedMs`.
 */
export function createGateway(pool: TunnelPool, upstream: URL, idleMs = 30_000): http.Server {
  const answered = new WeakSet<IncomingMessage>();
  const retries = new WeakMap<IncomingMessage, number>();

  function watch(
    outgoing: http.ClientRequest,
    request: IncomingMessage,
    client: http.ServerResponse | Socket,
  ): void {
    finished(client, () => outgoing.destroy());
    outgoing.setTimeout(idleMs, () => outgoing.destroy(new TunnelError('timeout', 'the upstream is silent')));
    outgoing.on('upgrade', () => answered.add(request));
    outgoing.on('response', (response) => {
      answered.add(request);
      response.on('error', () => reset(request));
    });
  }

  const proxy = createProxyMiddleware({
    target: upstream.origin,
    agent: upstream.protocol === 'https:' ? httpsAgent(pool) : httpAgent(pool),
    changeOrigin: true,
    xfwd: true,
    on: {
      proxyReq: watch,
      proxyReqWs: watch,
      error(error, request, response) {
        console.error(error.message);
        if (answered.has(request)) {
          reset(request);
          return;
        }
        const reason = error instanceof TunnelError ? error.reason : '';
        const status = reason === 'timeout' ? 504 : /no-host|overloaded|closed/.test(reason) ? 503 : 502;
        // A WebSocket has only its socket.
        if (!('writeHead' in response)) {
          response.end(`HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\nConnection: close\r\n\r\n`);
          return;
        }
        const count = retries.get(request) ?? 0;
        retries.set(request, count + 1);
        if (reason === 'lost' && isSafe(request) && count < 2) void proxy(request, response);
        else response.writeHead(status, { connection: 'close' }).end(STATUS_CODES[status]);
      },
    },
  });

  const app = express().use((request, response, next) => {
    delete request.headers.expect; // Node has answered it, and with it `proxyReq` is never called.
    // The proxy would send such a body with a length of 0.
    if (/DELETE|OPTIONS/.test(request.method) && request.headers['transfer-encoding'])
      return response.sendStatus(411);
    return proxy(request, response, next);
  });
  // WebSockets skip Express's middleware, so check their credentials in this listener.
  return http.createServer(app).on('upgrade', proxy.upgrade);
}
