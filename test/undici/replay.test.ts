// Keepalive and replacedMs are out of reach, so a request that stayed on a dead tunnel would hang.
import { Readable } from 'node:stream';
import t from 'tap';
import { createDispatcher } from 'tunnelpool/undici';
import { named, NEVER_MS } from '../fixtures/scene.js';
import { rejection, until, within } from '../fixtures/waits.js';
import { PROTOCOLS, startDispatcherScene } from './scene.js';

const { setUp, ca } = await startDispatcherScene(t);
const LOST = { reason: 'lost', code: 'ECONNRESET', host: 'a' };
const QUICK = { hedgeMs: 100 };

for (const protocol of PROTOCOLS) {
  t.test(`${protocol}: a reset replays GET, HEAD and OPTIONS, and nothing else`, async (t) => {
    const { a, seen, text } = await setUp(t, protocol);
    // undici sends no body with OPTIONS over HTTP/2.
    const body = protocol === 'h2' ? null : 'x';
    const safe = [{ method: 'GET' }, { method: 'HEAD' }, { method: 'OPTIONS', body }];
    const unsafe = [
      { method: 'POST', body: 'x', idempotent: true },
      { method: 'PUT', body: 'x' },
      { method: 'DELETE' },
      { method: body ? 'OPTIONS' : 'PATCH', body: Readable.from(['x']) },
    ];
    const answers = Promise.all(safe.map((more) => text('/safe', more)));
    const failures = Promise.all(unsafe.map((more) => rejection(text('/unsafe', more))));
    await until(() => seen.length === 7);
    a.reset();
    t.match(await failures, Array(4).fill(LOST));
    await until(() => seen.length === 10);
    for (const { response } of seen.slice(7)) response.end('again');
    t.strictSame(await answers, ['again', '', 'again']);
    t.equal(await text(), 'hello');
    t.equal(seen.filter(({ request }) => request.url === '/unsafe').length, 4);
  });

  t.test(`${protocol}: a response that has begun fails, and is not replayed`, async (t) => {
    const { a, seen, request } = await setUp(t, protocol);
    const begun = request('/part');
    const { request: incoming, response } = await until(() => seen[0]);
    // Only the end of the connection could end this body.
    if (protocol === 'h2') response.write('part');
    else incoming.socket.write('HTTP/1.1 200 OK\r\nConnection: close\r\n\r\npart');
    const failure = rejection((await begun).body.text());
    a.reset();
    t.match(await failure, LOST);
    t.equal(seen.length, 1);
  });

  t.test(`${protocol}: a GET leaves a dead host, even when it holds the only connection`, async (t) => {
    const { a, pool, text } = await setUp(t, protocol, { connections: 1 }, QUICK);
    await text();
    a.blackHole();
    t.strictSame(await within(Promise.all([text(), text(), text()]), 'the replays'), Array(3).fill('hello'));
    await t.resolves(within(pool.close({ drainMs: 0 }), 'the close'), 'the first attempt is no loss');
  });
}

t.test('a GET leaves a host that dies while it drains', async (t) => {
  const { a, b, pool, seen, text } = await setUp(t, 'http', {}, { ...QUICK, drainMs: NEVER_MS });
  const answer = text('/slow');
  await until(() => seen[0]);
  a.blackHole();
  pool.update(named({ b }));
  (await until(() => seen[1], 'the replay')).response.end('again');
  t.equal(await answer, 'again');
  a.reset();
});

t.test("a replay takes no kept socket of its host's other tunnels, which may be dead too", async (t) => {
  const { a, pool, web, seen, text } = await setUp(t, 'http', {}, { tunnels: { min: 2, max: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  const sent = () => a.connections.map(({ up }) => up.received);
  const before = sent();
  const answer = text('/slow', { headers: { padding: 'x'.repeat(12_000) } });
  await until(() => seen[0]);
  const carrier = a.connections[sent().findIndex((bytes, at) => bytes - before[at] > 12_000)];
  await Promise.all([text(), text(), text()]);
  const kept = new Set(web.sockets);
  carrier.reset();
  const { request, response } = await until(() => seen[4], 'the replay');
  response.end('again');
  t.strictSame([await answer, kept.has(request.socket)], ['again', false]);
});

t.test('a replay is the request as it was made, though its caller has changed the options', async (t) => {
  const { a, seen, origin, dispatcher } = await setUp(t, 'http');
  const options = { origin, path: '/one', method: 'GET', headers: { 'x-user': 'one' }, query: { n: 1 } };
  const answered = dispatcher.request(options);
  [options.path, options.headers['x-user'], options.query.n] = ['/two', 'two', 2];
  await until(() => seen[0]);
  a.reset();
  const { request, response } = await until(() => seen[1]);
  response.end();
  await answered;
  t.strictSame([request.url, request.headers['x-user']], ['/one?n=1', 'one']);
});

for (const method of ['POST', 'GET']) {
  t.test(`a half-answered ${method} is not sent again when the request behind it is aborted`, async (t) => {
    const { seen, request, text } = await setUp(t, 'http', { connections: 1, pipelining: 2 });
    const begun = request('/first', { method });
    (await until(() => seen[0])).response.write('part');
    const cut = rejection((await begun).body.text());
    const stop = new AbortController();
    const aborted = rejection(request('/second', { signal: stop.signal }));
    await until(() => seen[1]);
    stop.abort();
    t.match([await aborted, await cut], [{ name: 'AbortError' }, { code: 'UND_ERR_SOCKET' }]);
    t.strictSame([await text(), seen.length], ['hello', 3]);
  });
}

t.test('a POST on a silent tunnel waits, and is answered if that comes back', async (t) => {
  const { a, seen, text } = await setUp(t, 'http', {}, QUICK);
  const posted = text('/post', { method: 'POST', body: 'x' });
  const { response } = await until(() => seen[0]);
  const accepted = a.connections.length;
  a.blackHole();
  const dialed = text();
  await until(() => a.connections.length > accepted, 'the attempt to replace the silent tunnel');
  await dialed;
  response.end('once');
  a.resume();
  t.equal(await within(posted, 'the answer'), 'once');
  t.equal(seen.filter(({ request }) => request.method === 'POST').length, 1);
});

t.test('a GET keeps its first attempt, in case the replay finds no tunnel', async (t) => {
  const { a, pool, origin } = await setUp(t, 'http', {}, QUICK);
  let dials = 0;
  const dial = (...args) =>
    ++dials === 1 ? pool.host('a').dial(...args) : Promise.reject(new Error('no tunnel'));
  const dispatcher = createDispatcher({ dial: (...args) => dial(...args).finally(() => a.blackHole()) });
  t.teardown(() => dispatcher.destroy());
  const answered = dispatcher.request({ origin, path: '/', method: 'GET' });
  await until(() => dials === 2);
  a.resume();
  t.equal(await (await answered).body.text(), 'hello');
});

t.test('a POST is not written to a quiet tunnel that was forgotten', async (t) => {
  const { a, seen, text } = await setUp(t, 'https', {}, QUICK);
  await text();
  const now = performance.now.bind(performance);
  t.capture(performance, 'now', () => now() + 60_000);
  a.forget();
  t.equal(await within(text('/', { method: 'POST', body: Readable.from(['x']) }), 'the POST'), 'hello');
  t.equal(seen.filter(({ request }) => request.method === 'POST').length, 1);
});

for (const [fault, poolOptions] of [['reset'], ['blackHole', QUICK]]) {
  t.test(`a POST that meets a ${fault} during the TLS handshake moves, with its body`, async (t) => {
    const { a, pool, seen, origin } = await setUp(t, 'https', {}, poolOptions);
    let dials = 0;
    const dial = (...args) => pool.dial(...args).finally(() => ++dials === 1 && a[fault]());
    const dispatcher = createDispatcher({ dial }, { tls: { ca } });
    t.teardown(() => dispatcher.destroy());
    const answered = dispatcher.request({
      origin,
      path: '/up',
      method: 'POST',
      body: Readable.from(['body']),
    });
    const { request, response } = await until(() => seen[0]);
    request.pipe(response);
    t.equal(await (await answered).body.text(), 'body');
  });
}

t.test('it replays twice at most, with the same headers, and not at all with `replay: false`', async (t) => {
  for (const [replay, times] of [
    [undefined, 3],
    [false, 1],
  ]) {
    const { a, b, web, seen, text } = await setUp(t, 'http', { replay }, { backoff: { initialMs: 10 } });
    web.server.on('request', () => [a, b].forEach((relay) => relay.reset()));
    const error = await rejection(text('/cut', { headers: new Map([['x-id', '7']]).entries() }));
    t.match(error, { reason: 'lost' });
    t.strictSame(
      seen.map(({ request }) => request.headers['x-id']),
      Array(times).fill('7'),
    );
  }
});

t.test("a target's own hang-up is not replayed", async (t) => {
  const { web, seen, text } = await setUp(t, 'http');
  web.server.on('request', (request) => request.socket.destroy());
  t.match(await rejection(text('/hang-up')), { code: 'UND_ERR_SOCKET' });
  t.equal(seen.length, 1);
});
