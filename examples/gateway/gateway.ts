import { type ClientRequest, STATUS_CODES } from 'node:http';
import type { Socket } from 'node:net';
import proxy from '@fastify/http-proxy';
import type { FastifyError, FastifyInstance, FastifyRequest } from 'fastify';
import { TunnelError, type TunnelPool } from 'tunnelpool';
import { httpAgent, httpsAgent } from 'tunnelpool/http';
import { createDispatcher } from 'tunnelpool/undici';
import { WebSocket } from 'ws';

export interface GatewayOptions {
  pool: TunnelPool;
  upstream: URL;
  /** How long the upstream may take to begin an answer. */
  timeoutMs: number;
}

function statusOf(error: FastifyError): number {
  const { statusCode = 500 } = error;
  // Fastify's own verdict on a bad request.
  if (statusCode < 500) return statusCode;
  // The proxy wraps what the dispatcher says.
  const cause = error instanceof TunnelError ? error : error.cause;
  const reason = cause instanceof TunnelError ? cause.reason : undefined;
  if (reason === 'no-host' || reason === 'overloaded' || reason === 'closed') return 503;
  return reason === 'timeout' || statusCode === 504 ? 504 : 502;
}

function forwarded({ ip, host, protocol }: FastifyRequest): Record<string, string> {
  return { 'x-forwarded-for': ip, 'x-forwarded-host': host, 'x-forwarded-proto': protocol };
}

/** To an HTTP/1.0 client, such as nginx by default, a plain close would look like the end of the body. */
function reset(socket: Socket): void {
  try {
    socket.resetAndDestroy();
  } catch {
    // Node cannot reset a TLS or unix socket.
    socket.destroy();
  }
}

/**
 * The proxy closes a client with an error's text as the reason. That would name the bastion, and past 123 bytes it
 * would crash the process. The upstream's own reasons come as Buffers, and pass.
 */
class DiscreetWebSocket extends WebSocket {
  override close(code?: number, reason?: string | Buffer): void {
    super.close(code, typeof reason === 'string' ? undefined : reason);
  }
}

/** A Fastify plugin that passes every request and WebSocket on to `upstream`, through the pool. */
export async function gateway(
  app: FastifyInstance,
  { pool, upstream, timeoutMs }: GatewayOptions,
): Promise<void> {
  const secure = upstream.protocol === 'https:';
  const wsClientOptions = {
    // WebSockets do not use the dispatcher. Without an agent they would go around the tunnel.
    agent: secure ? httpsAgent(pool) : httpAgent(pool),
    handshakeTimeout: timeoutMs,
    // The proxy would keep the connection of a refused handshake open.
    finishRequest: (request: ClientRequest) => request.on('response', (refusal) => refusal.destroy()).end(),
    rewriteRequestHeaders: (_own: unknown, request: FastifyRequest) => {
      const { cookie, authorization } = request.headers;
      return { ...(cookie && { cookie }), ...(authorization && { authorization }), ...forwarded(request) };
    },
  };

  // The proxy accepts a WebSocket before it connects to the upstream. After that, no status can be sent.
  app.addHook('preHandler', async (request) => {
    if (request.headers.upgrade?.toLowerCase() !== 'websocket') return;
    const socket = await pool.dial(`${upstream.hostname}:${upstream.port || (secure ? 443 : 80)}`, {
      timeoutMs,
    });
    socket.destroy();
  });

  // An error's text names the bastion, so only the log gets it.
  app.setErrorHandler((error: FastifyError, request, reply) => {
    request.log.warn(error);
    // The upstream's headers may have come, without a byte of its body.
    for (const name of Object.keys(reply.getHeaders())) reply.removeHeader(name);
    const status = statusOf(error);
    return reply.code(status).send(STATUS_CODES[status]);
  });

  await app.register(proxy, {
    upstream: upstream.href,
    undici: createDispatcher(pool, { headersTimeout: timeoutMs }),
    destroyAgent: true,
    // An upstream that sheds load should not get each request ten more times.
    maxRetriesOn503: 0,
    replyOptions: {
      // Node has answered `Expect`, which curl sends with a large upload, and undici would refuse it.
      rewriteRequestHeaders: (request, headers) => ({
        ...headers,
        ...forwarded(request as FastifyRequest),
        expect: undefined,
      }),
      onResponse(request, reply, { stream }) {
        stream.on('error', () => reply.raw.headersSent && reset(request.socket));
        reply.send(stream);
      },
    },
    websocket: true,
    wsClientOptions,
    wsServerOptions: { WebSocket: DiscreetWebSocket as never }, // The proxy's types want ws's CommonJS class.
  });
}
