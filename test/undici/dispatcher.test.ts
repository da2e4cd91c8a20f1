import { AsyncLocalStorage } from 'node:async_hooks';
import { once } from 'node:events';
import { createServer } from 'node:http2';
import { PassThrough, Readable } from 'node:stream';
import { text as readText } from 'node:stream/consumers';
import proxy from '@fastify/http-proxy';
import fastify from 'fastify';
import t from 'tap';
import { undiciConnector } from 'tunnelpool/http';
import { createDispatcher } from 'tunnelpool/undici';
import { Agent, fetch as undiciFetch, interceptors, WebSocket } from 'undici';
import { WebSocketServer } from 'ws';
import { freePort, listen } from '../fixtures/listen.js';
import { own } from '../fixtures/scene.js';
import { digestOf, seededDigest, seededStream } from '../fixtures/targets.js';
import { rejection, until, within } from '../fixtures/waits.js';
import { PROTOCOLS, startDispatcherScene } from './scene.js';

const { setUp, ca } = await startDispatcherScene(t);

/** Its dials never end, so nothing connects. */
function stuckDialer() {
  const signals = [];
  return { signals, dial: (_, { signal }) => new Promise(() => signals.push(signal)) };
}
const STUCK = { origin: 'http://localhost:1', path: '/', method: 'GET' };

for (const protocol of PROTOCOLS) {
  t.test(`${protocol}: undici's fetch, Node's and request share one socket`, async (t) => {
    const { web, seen, origin, dispatcher, text } = await setUp(t, protocol);
    web.server.prependListener('request', (_, response) => {
      response.writeEarlyHints({ link: '</a>; rel=preload' });
      response.setHeader('set-cookie', ['a=1', 'b=2']);
    });
    for (const each of [undiciFetch, fetch]) {
      const response = await each(origin, { dispatcher, method: 'POST', body: 'x' });
      t.strictSame([await response.text(), response.headers.getSetCookie()], ['hello', ['a=1', 'b=2']]);
    }
    t.equal(await text(), 'hello');
    t.strictSame([web.accepted, seen[0].request.httpVersion], [1, protocol === 'h2' ? '2.0' : '1.1']);
  });

  t.test(`${protocol}: a large body goes there and back, and waits for a late reader`, async (t) => {
    const { web, request } = await setUp(t, protocol);
    web.server.on('request', (incoming, response) => incoming.pipe(response));
    const { body } = await request('/echo', { method: 'PUT', body: seededStream(3e6) });
    await until(() => body.readableLength >= body.readableHighWaterMark);
    await request().then((other) => other.body.dump());
    t.ok(body.readableLength < 1e6);
    t.same(await digestOf(body), seededDigest(3e6));
  });

  t.test(`${protocol}: a refusal, an abort and a timeout each fail one request`, async (t) => {
    const { web, request, text } = await setUp(t, protocol, { connections: 1 });
    const origin = `${protocol === 'http' ? 'http' : 'https'}://localhost:${await freePort()}`;
    t.match(await rejection(request('/', { origin })), {
      reason: 'target-unreachable',
      code: 'ECONNREFUSED',
    });
    const stop = new AbortController();
    web.server.once('request', () => stop.abort());
    t.match(await rejection(request('/never', { signal: stop.signal })), { name: 'AbortError' });
    t.match(await rejection(request('/never', { headersTimeout: 1 })), { code: 'UND_ERR_HEADERS_TIMEOUT' });
    t.match(await rejection(request('no-slash')), { code: 'UND_ERR_INVALID_ARG' });
    t.equal(await text(), 'hello');
  });

  t.test(`${protocol}: a WebSocket goes through the tunnel, and a cut closes it with 1006`, async (t) => {
    const { a, web, origin, dispatcher } = await setUp(t, protocol);
    new WebSocketServer({ server: web.server }).on('connection', (peer) =>
      peer.on('message', () => peer.send('pong')),
    );
    const socket = new WebSocket(origin.replace('http', 'ws'), { dispatcher });
    await within(once(socket, 'open'), 'the upgrade');
    await within(dispatcher.close(), 'the close, which leaves an upgraded socket to its owner');
    socket.send('ping');
    t.equal((await once(socket, 'message'))[0].data, 'pong');
    const closed = new Promise((resolve) => socket.addEventListener('close', resolve));
    a.reset();
    t.equal((await within(closed, 'the close')).code, 1006);
  });
}

t.test('CONNECT goes through the tunnel, and a cut fails its socket', async (t) => {
  const { a, web, origin, dispatcher } = await setUp(t, 'h2');
  web.server.on('connect', (_, peer) => peer.on('error', () => {}).write('HTTP/1.1 200 OK\r\n\r\npart'));
  const { socket } = await dispatcher.connect({ origin, path: 'localhost:1' });
  const failure = rejection(readText(socket));
  a.reset();
  t.match(await failure, { reason: 'lost' });
});

t.test('HTTP/2 runs GETs side by side on one socket, with or without TLS', async (t) => {
  const { pool, web, seen, text } = await setUp(t, 'h2', { pipelining: 10 });
  await text();
  const answers = Promise.all([text('/1'), text('/2'), text('/3')]);
  await until(() => seen.length === 4);
  for (const { request, response } of seen.slice(1)) response.end(request.url);
  t.strictSame([await answers, web.accepted], [['/1', '/2', '/3'], 1]);

  const plain = await own(t, listen(createServer((request, response) => response.end(request.httpVersion))));
  const dispatcher = createDispatcher(pool, { useH2c: true });
  t.teardown(() => dispatcher.destroy());
  t.equal(await (await fetch(`http://${plain.address}`, { dispatcher })).text(), '2.0');
});

t.test('HTTP/2: an idle socket closes after keepAliveTimeout, and a busy one does not', async (t) => {
  const { pool, seen, text } = await setUp(t, 'h2', { keepAliveTimeout: 1 });
  const sockets = () => pool.status()[0].sockets;
  const slow = text('/slow');
  await until(() => seen[0]);
  await text();
  await until(() => sockets() === 1);
  seen[0].response.end('slow');
  t.equal(await slow, 'slow');
  await until(() => sockets() === 0);
});

t.test('HTTP/2: a body that arrives in one packet with its headers is not lost', async (t) => {
  const { a, pool, web, origin, dispatcher } = await setUp(t, 'h2');
  const connect = undiciConnector(pool, { ca, ALPNProtocols: ['h2'] });
  const agent = new Agent({ connect, allowH2: true });
  t.teardown(() => agent.destroy());
  a.link.delayMs = 20;
  web.server.on('request', ({ url }, response) => url === '/' || response.addTrailers({ sum: '5' }));
  web.server.on('request', ({ url }, response) => url === '/' || response.end('hello'));
  for (const each of [dispatcher, agent]) {
    const answers = [
      await each.request({ origin, path: '/', method: 'PUT', body: Readable.from(['x']) }),
      await each.request({ origin, path: '/trailers', method: 'GET' }),
    ];
    t.strictSame(await Promise.all(answers.map(({ body }) => body.text())), ['hello', 'hello']);
  }
});

t.test("Fastify's proxy gets its answer through a reset", async (t) => {
  const { a, seen, origin, dispatcher } = await setUp(t, 'http');
  const app = fastify().register(proxy, { upstream: origin, undici: dispatcher });
  t.teardown(() => app.close());
  const answered = app.inject('/slow');
  await until(() => seen[0]);
  a.reset();
  (await until(() => seen[1])).response.end('again');
  t.match(await answered, { statusCode: 200, body: 'again' });
});

t.test('interceptors compose with it', async (t) => {
  const { web, origin, dispatcher } = await setUp(t, 'http');
  web.server.once('request', (_, response) => response.writeHead(302, { location: '/' }).end());
  const composed = dispatcher.compose(interceptors.redirect({ maxRedirections: 1 }));
  t.equal(await (await composed.request({ origin, path: '/old', method: 'GET' })).body.text(), 'hello');
  await within(composed.close(), 'the close');
});

t.test('the certificate is checked, by `tls` or by `connect`', async (t) => {
  const untrusting = await setUp(t, 'https', { tls: undefined });
  t.match(await rejection(untrusting.text()), { code: 'UNABLE_TO_VERIFY_LEAF_SIGNATURE' });
  const { text } = await setUp(t, 'https', { tls: undefined, connect: { ca } });
  t.equal(await text(), 'hello');
  t.match(await rejection(text('/', { servername: 'other.test' })), { code: 'ERR_TLS_CERT_ALTNAME_INVALID' });
});

t.test('a signal and connectTimeout each end the dial', async (t) => {
  const dialer = stuckDialer();
  const dispatcher = createDispatcher(dialer);
  for (const send of [
    (signal) => dispatcher.request({ ...STUCK, signal }),
    (signal) => undiciFetch('http://localhost:8080', { dispatcher, signal }),
    (signal) => fetch('https://localhost:8080', { dispatcher, signal }),
  ]) {
    const stop = new AbortController();
    const failure = rejection(send(stop.signal));
    const dial = await until(() => dialer.signals.pop());
    stop.abort();
    t.match(await failure, { name: 'AbortError' });
    await until(() => dial.aborted);
  }
  t.match(await rejection(dispatcher.request({ ...STUCK, signal: AbortSignal.abort() })), {
    name: 'AbortError',
  });
  t.equal(dialer.signals.length, 0);

  const error = await rejection(createDispatcher(dialer, { connectTimeout: 20 }).request(STUCK));
  t.match(error, { reason: 'timeout', code: 'UND_ERR_CONNECT_TIMEOUT', message: /localhost:1 within 20 ms/ });
  t.ok(dialer.signals[0].aborted);
});

t.test('a request in line can be aborted, or failed by its body', async (t) => {
  const { seen, text } = await setUp(t, 'http', { connections: 1 });
  const first = text('/first');
  const [stop, body] = [new AbortController(), new PassThrough()];
  const failures = [text('/', { signal: stop.signal }), text('/', { method: 'POST', body })].map(rejection);
  const last = text('/', { method: 'POST', body: Readable.from(['x']) });
  stop.abort();
  body.destroy(new Error('no body'));
  t.match(await Promise.all(failures), [{ name: 'AbortError' }, { message: 'no body' }]);
  (await until(() => seen[0])).response.end('first');
  t.strictSame([await first, await last, seen.length], ['first', 'hello', 2]);
});

t.test('the line keeps its order when the target closes each connection', async (t) => {
  const { web, seen, text } = await setUp(t, 'https', { connections: 1 });
  web.server.on('request', (_, response) => response.setHeader('connection', 'close').end());
  const paths = ['/1', '/2', '/3', '/4'];
  await Promise.all(paths.map((path) => text(path)));
  t.strictSame(
    seen.map(({ request }) => request.url),
    paths,
  );
});

t.test('close waits for requests, even a replayed one, and destroy fails them', async (t) => {
  const { a, pool, seen, dispatcher, text } = await setUp(t, 'http', { connections: 1 });
  const answers = Promise.all([text('/slow'), text()]);
  await until(() => seen[0]);
  const closed = dispatcher.close();
  t.match(await rejection(text()), { code: 'UND_ERR_CLOSED' });
  a.reset();
  (await until(() => seen.slice(1).find(({ request }) => request.url === '/slow'))).response.end('slow');
  t.strictSame(await answers, ['slow', 'hello']);
  await within(closed, 'the close');
  await until(() => pool.status().every(({ sockets }) => sockets === 0));

  const stuck = createDispatcher(stuckDialer(), { connections: 1 });
  const failures = [stuck.request(STUCK), stuck.request(STUCK)].map(rejection);
  await within(new Promise((resolve) => stuck.destroy(resolve)), 'the callback');
  failures.push(rejection(stuck.request(STUCK)));
  t.match(await Promise.all(failures), Array(3).fill({ code: 'UND_ERR_DESTROYED' }));
});

t.test('maxOrigins and clientTtl hold', async (t) => {
  const { web, text } = await setUp(t, 'http', { maxOrigins: 1, clientTtl: 1 });
  await text();
  t.match(await rejection(text('/', { origin: `http://${web.address}` })), {
    code: 'UND_ERR_MAX_ORIGINS_REACHED',
  });
  await until(async () => (await text(), web.accepted > 1));
});

t.test("a dial runs in its request's context, even after a wait in line", async (t) => {
  const [storage, contexts] = [new AsyncLocalStorage(), []];
  const dial = () => (contexts.push(storage.getStore()), Promise.reject(new Error('refused')));
  const dispatcher = createDispatcher({ dial }, { connections: 1 });
  await Promise.all([1, 2].map((id) => storage.run(id, () => rejection(dispatcher.request(STUCK)))));
  t.strictSame(contexts, [1, 2]);
});

t.test('bad arguments are refused', async (t) => {
  const dialer = stuckDialer();
  t.throws(() => createDispatcher({}), { reason: 'config', message: /dialer/ });
  for (const options of [
    { connect() {} },
    { factory() {} },
    { replay: 'no' },
    { connectTimeout: -1 },
    { connections: 1.5 },
    { tls: 1 },
  ])
    t.throws(() => createDispatcher(dialer, options), {
      reason: 'config',
      message: new RegExp(Object.keys(options)[0]),
    });
  t.throws(() => createDispatcher(dialer, { headersTimeout: -1 }), { code: 'UND_ERR_INVALID_ARG' });
  for (const origin of [undefined, 'ftp://localhost', 'http://localhost/path'])
    await t.rejects(createDispatcher(dialer).request({ ...STUCK, origin }));
  t.equal(dialer.signals.length, 0);
});
