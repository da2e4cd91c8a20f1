import { once } from 'node:events';
import { createSecureServer } from 'node:http2';
import { Readable } from 'node:stream';
import t from 'tap';
import { undiciConnector } from 'tunnelpool/http';
import { Agent, fetch as undiciFetch, request, RetryAgent } from 'undici';
import { caughtUp } from '../fixtures/barriers.js';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { freePort, listen } from '../fixtures/listen.js';
import { digestOf, seededDigest, seededStream } from '../fixtures/targets.js';
import { rejection, until } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const bastion = await startBastion();
const { pool } = bastion;
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost');

function dispatcherFor(t, web, tls) {
  const dispatcher = new Agent({
    connect: undiciConnector(pool, { ca, ...tls }),
    allowH2: true,
    connections: 1,
  });
  t.teardown(async () => {
    await dispatcher.destroy();
    await bastion.noOpenSockets();
    await web.close();
  });
  return dispatcher;
}

for (const [scheme, tls] of [['http'], ['https', { key, cert }]]) {
  async function setUp(t) {
    const web = await startWeb(tls);
    const dispatcher = dispatcherFor(t, web);
    const origin = `${scheme}://localhost:${web.port}`;
    return {
      web,
      origin,
      dispatcher,
      get: (path, options) => undiciFetch(origin + path, { dispatcher, ...options }),
    };
  }

  t.test(scheme, async (t) => {
    t.test("undici's fetch and Node's share one socket, and work after a reconnect", async (t) => {
      const { web, origin, dispatcher } = await setUp(t);
      for (const connections of [1, 2]) {
        for (const each of [undiciFetch, fetch])
          t.equal(await (await each(origin, { dispatcher })).text(), 'hello');
        t.equal(web.accepted, connections);
        await bastion.reconnect();
      }
    });

    t.test('a large upload arrives whole', async (t) => {
      const { origin, dispatcher } = await setUp(t);
      const { body } = await request(`${origin}/digest`, {
        dispatcher,
        method: 'PUT',
        body: seededStream(6e6),
      });
      t.same(await body.json(), seededDigest(6e6));
    });

    t.test('a reader that starts after the target has closed gets every byte', async (t) => {
      const { web, get } = await setUp(t);
      web.server.prependListener('request', (_, response) => response.setHeader('connection', 'close'));
      for (const bytes of [5000, 20_000, 40_000, 70_000, 100_000, 140_000, 1_000_000]) {
        // undici cancels the body of a Response that is collected, so keep all of it.
        const response = await get(`/bytes/${bytes}`);
        await until(() => web.sockets.size === 0);
        await caughtUp(bastion);
        t.same(await digestOf(Readable.fromWeb(response.body)), seededDigest(bytes));
      }
    });

    t.test('a cut body fails with the cause, whether or not it is framed', async (t) => {
      const { get } = await setUp(t);
      for (const path of ['/part', '/unframed']) {
        const failure = rejection((await get(path)).text());
        await bastion.reconnect();
        t.match(await failure, { cause: { reason: 'lost', code: 'ECONNRESET', host: 'bastion' } }, path);
      }
      t.equal(await (await get('/unframed/whole')).text(), 'part');
    });

    t.test('RetryAgent repeats a request that a lost tunnel cut', async (t) => {
      const { web, origin, dispatcher } = await setUp(t);
      const answered = request(`${origin}/never`, {
        dispatcher: new RetryAgent(dispatcher, { minTimeout: 1 }),
      });
      await once(web.server, 'request');
      web.server.once('request', (_, response) => response.end('second try'));
      await bastion.reconnect();
      t.equal(await (await answered).body.text(), 'second try');
    });

    t.test('a refusal, an abort and a timeout each fail the request', async (t) => {
      const { web, origin, dispatcher, get } = await setUp(t);
      await t.rejects(undiciFetch(`${scheme}://localhost:${await freePort()}`, { dispatcher }), {
        cause: { reason: 'target-unreachable', code: 'ECONNREFUSED' },
      });
      const stop = new AbortController();
      web.server.once('request', () => stop.abort());
      await t.rejects(get('/never', { signal: stop.signal }), { name: 'AbortError' });
      await t.rejects(request(`${origin}/never`, { dispatcher, headersTimeout: 1 }), {
        code: 'UND_ERR_HEADERS_TIMEOUT',
      });
    });
  });
}

t.test('HTTP/2 runs many requests on one socket, fails a cut one, and works after a reconnect', async (t) => {
  const server = createSecureServer({ key, cert, allowHTTP1: true }, (request, response) =>
    response[request.url === '/part' ? 'write' : 'end'](request.httpVersion),
  );
  const web = await listen(server);
  const dispatcher = dispatcherFor(t, web, { ALPNProtocols: ['h2', 'http/1.1'] });
  const get = (path) => request(`https://localhost:${web.port}${path}`, { dispatcher });
  const text = async () => (await get('/')).body.text();
  t.same(await Promise.all([text(), text(), text()]), ['2.0', '2.0', '2.0']);
  t.equal(web.accepted, 1);
  const failure = rejection((await get('/part')).body.text());
  await bastion.reconnect();
  t.match(await failure, { reason: 'lost' });
  t.equal(await text(), '2.0');
});
