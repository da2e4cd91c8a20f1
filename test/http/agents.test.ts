import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { join } from 'node:path';
import t from 'tap';
import { httpAgent, httpsAgent } from 'tunnelpool/http';
import WebSocket, { WebSocketServer } from 'ws';
import { caughtUp } from '../fixtures/barriers.js';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { digestOf, readText, seededChunks, seededDigest, seededStream } from '../fixtures/targets.js';
import { record, rejection, until } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const bastion = await startBastion();
const { pool } = bastion;
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost');

const kinds = {
  http: { client: http, makeAgent: httpAgent, tls: undefined },
  https: {
    client: https,
    makeAgent: (dialer, options) => httpsAgent(dialer, { ca, ...options }),
    tls: { key, cert },
  },
};

for (const [scheme, { client, makeAgent, tls }] of Object.entries(kinds)) {
  async function setUp(t, { dialer = pool, agentOptions, listenAt } = {}) {
    const web = await startWeb(tls, listenAt);
    const agent = makeAgent(dialer, agentOptions);
    t.teardown(async () => {
      agent.destroy();
      await bastion.noOpenSockets();
      await until(() => web.sockets.size === 0, 'the target to see every connection close');
      await web.close();
    });
    const request = (path, options) =>
      client.request({ host: 'localhost', port: web.port, path, agent, ...options });
    const get = (path, options) =>
      new Promise((resolve, reject) =>
        request(path, options).on('response', resolve).on('error', reject).end(),
      );
    return { web, agent, request, get, text: (...args) => get(...args).then(readText) };
  }

  t.test(scheme, async (t) => {
    t.test('keep-alive reuses one socket, and a reconnect costs no request', async (t) => {
      const { web, text } = await setUp(t);
      for (let count = 0; count < 3; count++) t.equal(await text('/'), 'hello');
      t.equal(web.accepted, 1);
      await bastion.reconnect();
      t.equal(await text('/'), 'hello');
      t.equal(web.accepted, 2);
    });

    t.test('the socket names the host that carries it', async (t) => {
      const { get } = await setUp(t);
      t.equal((await get('/')).resume().socket.via, 'bastion');
    });

    t.test('without keep-alive, each channel closes by itself', async (t) => {
      const { web, text } = await setUp(t, { agentOptions: { keepAlive: false } });
      t.same(await Promise.all(Array.from({ length: 20 }, () => text('/'))), Array(20).fill('hello'));
      t.equal(web.accepted, 20);
      await bastion.noOpenSockets();
    });

    t.test('maxSockets counts the dials that are under way', async (t) => {
      const { web, text } = await setUp(t, { agentOptions: { maxSockets: 2 } });
      await Promise.all(Array.from({ length: 10 }, () => text('/')));
      t.equal(web.accepted, 2);
    });

    t.test('large bodies pass both ways', async (t) => {
      const { get, request } = await setUp(t);
      t.same(await digestOf(await get('/bytes/6000000')), seededDigest(6e6));
      const [response] = await once(
        seededStream(6e6).pipe(request('/digest', { method: 'PUT' })),
        'response',
      );
      t.same(JSON.parse(await readText(response)), seededDigest(6e6));
    });

    t.test('a reader that starts after the target has closed gets every byte', async (t) => {
      const { web, get } = await setUp(t);
      // These sizes leave the last bytes in each of the buffers on the way.
      for (const bytes of [5000, 20_000, 40_000, 70_000, 100_000, 140_000, 1_000_000]) {
        const response = await get(`/bytes/${bytes}`, { headers: { connection: 'close' } });
        await until(() => web.sockets.size === 0);
        await caughtUp(bastion);
        t.same(await digestOf(response), seededDigest(bytes));
      }
    });

    for (const [name, finish] of [
      ['is still writable', () => {}],
      ['has ended its own side', (socket) => socket.end()],
    ]) {
      t.test(`a late reader of an upgraded socket that ${name} gets every byte`, async (t) => {
        const { web, request } = await setUp(t);
        let server;
        web.server.on('upgrade', (_, socket) =>
          (server = socket).resume().write('HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: raw\r\n\r\n'),
        );
        const [, socket] = await once(
          request('/', { headers: { connection: 'upgrade', upgrade: 'raw' } }).end(),
          'upgrade',
        );
        const errors = record(socket, 'error');
        server.end(Buffer.concat([...seededChunks(5000)]), () => server.destroy());
        await until(() => socket.readableLength === 5000);
        await caughtUp(bastion);
        finish(socket);
        await caughtUp(bastion);
        t.same(await digestOf(socket), seededDigest(5000));
        await until(() => socket.closed);
        t.same(errors, []);
      });
    }

    t.test('a cut body fails with the cause, whether or not it is framed', async (t) => {
      const { get, text } = await setUp(t);
      const failures = [await get('/part'), await get('/unframed')].map((response) =>
        rejection(readText(response)),
      );
      await bastion.reconnect();
      for (const failure of failures) t.match(await failure, { reason: 'lost', code: 'ECONNRESET' });
      t.equal(await text('/unframed/whole'), 'part');
    });

    t.test('a request that is cut fails once', async (t) => {
      const { web, request } = await setUp(t);
      const upload = seededStream(Infinity).pipe(request('/never', { method: 'PUT' }));
      const errors = record(upload, 'error');
      const [received] = await once(web.server, 'request');
      await bastion.reconnect();
      received.resume();
      await until(() => upload.destroyed);
      t.match(errors, [{ reason: 'lost' }]);
      t.equal(errors.length, 1);
    });

    t.test("a refused or malformed target is the request's error", async (t) => {
      const { text } = await setUp(t);
      await t.rejects(text('/', { port: await freePort() }), {
        reason: 'target-unreachable',
        code: 'ECONNREFUSED',
      });
      await t.rejects(text('/', { port: 70000 }), { reason: 'config', message: /port/ });
    });

    t.test('timeouts and aborts end a request that gets no answer', async (t) => {
      const { web, request, text } = await setUp(t);
      for (const timed of [
        () => request('/never', { timeout: 30 }),
        () => request('/never').setTimeout(30),
      ]) {
        const waiting = timed().end();
        await once(waiting, 'timeout');
        await t.rejects(once(waiting.destroy(new Error('too slow')), 'response'), /too slow/);
      }
      const stop = new AbortController();
      web.server.on('request', () => stop.abort());
      await t.rejects(text('/never', { signal: stop.signal }), { name: 'AbortError' });
    });

    t.test("an idle socket closes after the agent's timeout", async (t) => {
      const { web, text } = await setUp(t, { agentOptions: { timeout: 100 } });
      web.server.keepAliveTimeout = 0;
      t.equal(await text('/'), 'hello');
      await bastion.noOpenSockets();
    });

    t.test('a target may be a unix socket', async (t) => {
      const path = join(tempDir(), 'web');
      const { text } = await setUp(t, { listenAt: { path } });
      const dials = record(pool, 'dial');
      t.equal(await text('/', { socketPath: path, port: undefined }), 'hello');
      t.match(dials, [{ target: path }]);
    });

    t.test('ws talks, sees a lost tunnel as abnormal, and connects again', async (t) => {
      const { web, agent } = await setUp(t);
      new WebSocketServer({ server: web.server }).on('connection', (peer) =>
        peer.on('message', (data) => peer.send(data)),
      );
      for (const [finish, code] of [
        [() => bastion.reconnect(), 1006],
        [(socket) => socket.close(1000), 1000],
      ]) {
        const socket = new WebSocket(`${scheme}://localhost:${web.port}`, { agent });
        await once(socket, 'open');
        socket.send('ping');
        t.equal(String(await once(socket, 'message').then(([data]) => data)), 'ping');
        const [[closedWith]] = await Promise.all([once(socket, 'close'), finish(socket)]);
        t.equal(closedWith, code);
      }
    });

    t.test('an idle connection does not hold up a drain', async (t) => {
      const own = await startBastion();
      t.teardown(() => own.close());
      const { web, text } = await setUp(t, { dialer: own.pool });
      web.server.keepAliveTimeout = 0;
      await text('/');
      await t.resolves(own.pool.close({ drainMs: 3_600_000 }));
    });
  });
}
