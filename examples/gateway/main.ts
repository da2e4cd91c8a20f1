import { readFileSync } from 'node:fs';
import type { Socket } from 'node:net';
import { parseArgs } from 'node:util';
import Fastify from 'fastify';
import { register } from 'prom-client';
import { createPool, knownHosts } from 'tunnelpool';
import { registerMetrics } from 'tunnelpool/metrics';
import { gateway } from './gateway.js';

function fail(message: string): never {
  console.error(`${message}\nUsage: main.ts --upstream URL --key FILE [user@]bastion[:port]...`);
  process.exit(2);
}

async function main(): Promise<void> {
  const { values, positionals: hosts } = parseArgs({
    allowPositionals: true,
    options: {
      upstream: { type: 'string', default: '' },
      key: { type: 'string' },
      'known-hosts': { type: 'string', multiple: true },
      bind: { type: 'string', default: '127.0.0.1' },
      port: { type: 'string', default: '8080' },
      'admin-port': { type: 'string', default: '9090' },
      wait: { type: 'string', default: '2' },
      timeout: { type: 'string', default: '30' },
      grace: { type: 'string', default: '20' },
    },
  });
  const msOf = (flag: 'wait' | 'timeout' | 'grace'): number => {
    const ms = Math.ceil(Number(values[flag]) * 1000);
    return ms > 0 && ms <= 86_400_000 ? ms : fail(`--${flag} must be seconds, above 0 and at most 86400`);
  };
  const [waitMs, timeoutMs, graceMs] = [msOf('wait'), msOf('timeout'), msOf('grace')];
  const upstream = URL.parse(values.upstream);
  if (!upstream || !/^https?:$/.test(upstream.protocol))
    fail('--upstream must be an http:// or https:// URL');
  if (values.key === undefined) fail('--key is missing');
  if (hosts.length === 0) fail('Name at least one bastion');

  const pool = createPool({
    hosts,
    auth: { privateKey: readFileSync(values.key) },
    hostKeys: knownHosts({ files: values['known-hosts'] }),
    // While every bastion is down, a client gets its 503 after this long.
    deadlines: { waitMs },
  });
  registerMetrics(pool);

  const app = Fastify({ logger: true });
  pool.on('state', (event) => app.log[event.error ? 'warn' : 'info'](event, 'bastion'));
  let stopping = false;
  // A closing server ends only the connections that are idle, and would keep the others after their responses.
  app.addHook('onResponse', (request, _reply, done) => {
    if (stopping) request.socket.destroySoon();
    done();
  });
  await app.register(gateway, { pool, upstream, timeoutMs });
  const clients = new Set<Socket>();
  app.server.on('connection', (socket: Socket) =>
    clients.add(socket.on('close', () => clients.delete(socket))),
  );

  // On a port of their own, these hide none of the upstream's paths, and clients cannot read them.
  const admin = Fastify({ forceCloseConnections: true });
  admin.get('/readyz', (_request, reply) => {
    const isReady =
      !stopping && pool.status().some((host) => host.state === 'ready' && host.paused < host.tunnels);
    return reply.code(isReady ? 200 : 503).send();
  });
  admin.get('/metrics', async (_request, reply) =>
    reply.type(register.contentType).send(await register.metrics()),
  );

  const stop = new Promise((resolve) => process.once('SIGTERM', resolve).once('SIGINT', resolve));
  const url = await app.listen({ host: values.bind, port: Number(values.port) });
  const adminUrl = await admin.listen({ host: values.bind, port: Number(values['admin-port']) });
  app.log.info({ url, adminUrl }, 'started');

  await stop;
  stopping = true;
  setTimeout(() => clients.forEach((socket) => socket.resetAndDestroy()), graceMs).unref();
  // The requests end first, since they need the tunnels.
  await app.close();
  await pool.close().catch((error: unknown) => app.log.warn(error));
  await admin.close();
}

await main().catch((error: unknown) => fail((error as Error).message));
