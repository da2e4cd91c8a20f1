// A dispatcher, a pool of two hosts, and a target, for each protocol.
import { createServer } from 'node:http';
import { createSecureServer } from 'node:http2';
import { createServer as createTlsServer } from 'node:https';
import { createDispatcher } from 'tunnelpool/undici';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { startRaceScene } from '../fixtures/pools.js';
import { NEVER_MS, own } from '../fixtures/scene.js';

export const PROTOCOLS = ['http', 'https', 'h2'];

export async function startDispatcherScene(root) {
  const race = await startRaceScene(root);
  const { ca, issue } = makeCertificates();
  const tls = issue('localhost');

  /** Dials go to `a` while it can take them. The target answers `/`, and leaves any other path to the test. */
  async function setUp(t, protocol, options = {}, poolOptions = {}) {
    const create = { http: createServer, https: createTlsServer, h2: createSecureServer }[protocol];
    const server = create(protocol === 'http' ? {} : { ...tls, allowHTTP1: true });
    const seen = [];
    server.keepAliveTimeout = 0;
    server.on('request', (request, response) => {
      seen.push({ request, response });
      if (request.url === '/') request.resume().on('end', () => response.end('hello'));
    });
    const web = await own(t, listen(server));
    const [a, b] = [await race.relayed(t), await race.relayed(t)];
    // Only a test that asks for it has a tunnel found silent, which load can bring about too.
    const pool = await race.readyPool(
      t,
      { a, b },
      { route: () => ['a', 'b'], hedgeMs: 60_000, ...poolOptions },
    );
    const dispatcher = createDispatcher(pool, {
      tls: { ca },
      allowH2: protocol === 'h2',
      keepAliveTimeout: NEVER_MS,
      ...options,
    });
    t.teardown(() => dispatcher.destroy());
    const origin = `${protocol === 'http' ? 'http' : 'https'}://localhost:${web.port}`;
    const request = (path = '/', more = {}) => dispatcher.request({ origin, path, method: 'GET', ...more });
    const text = async (path?, more?) => (await request(path, more)).body.text();
    return { a, b, pool, web, seen, dispatcher, origin, request, text };
  }
  return { ...race, ca, tls, setUp };
}
