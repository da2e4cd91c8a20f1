// Keepalive and replacedMs are out of reach, so a request that is written to a dead socket would hang.
import { AsyncLocalStorage } from 'node:async_hooks';
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import t from 'tap';
import { httpAgent, httpsAgent } from 'tunnelpool/http';
import { makeCertificates } from '../fixtures/certificates.js';
import { startRaceScene } from '../fixtures/pools.js';
import { own } from '../fixtures/scene.js';
import { readText } from '../fixtures/targets.js';
import { nextEvent, until, within } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const { sshd, relayed, readyPool } = await startRaceScene(t);
const { ca, issue } = makeCertificates();

/** Lets time pass for the tunnel, which must not be waited for. */
function skipAhead(t, ms) {
  const now = performance.now.bind(performance);
  t.capture(performance, 'now', () => now() + ms);
}

for (const [scheme, client, makeAgent, tls] of [
  ['http', http, httpAgent],
  ['https', https, httpsAgent, issue('localhost')],
]) {
  /** An agent with four kept sockets. */
  async function setUp(t, hosts, options?) {
    const web = await own(t, startWeb(tls));
    web.server.keepAliveTimeout = 0;
    const pool = await readyPool(t, hosts, options);
    const agent = makeAgent(pool, { ca });
    t.teardown(() => agent.destroy());
    const request = (more = {}) => client.get(`${scheme}://localhost:${web.port}/`, { agent, ...more });
    const get = () =>
      new Promise((resolve, reject) => request().on('response', resolve).on('error', reject)).then(readText);
    const getFour = () => within(Promise.all([get(), get(), get(), get()]), 'four requests');
    await getFour();
    await until(() => Object.values(agent.freeSockets).flat().length === 4);
    return { web, pool, request, getFour };
  }
  const FOUR = Array(4).fill('hello');

  t.test(`${scheme}: sockets of a quiet tunnel are reused once it answers a ping`, async (t) => {
    const { web, getFour } = await setUp(t, { only: sshd }, { hedgeMs: 10_000 });
    skipAhead(t, 60_000);
    t.strictSame([await getFour(), web.accepted], [FOUR, 4]);
  });

  t.test(`${scheme}: no request fails on a quiet tunnel that was forgotten`, async (t) => {
    const relay = await relayed(t);
    const { web, getFour } = await setUp(t, { only: relay });
    skipAhead(t, 60_000);
    relay.forget();
    t.strictSame([await getFour(), web.accepted], [FOUR, 8]);
  });

  t.test(`${scheme}: once one request has found the tunnel silent, no other takes its sockets`, async (t) => {
    const relay = await relayed(t);
    const { pool, request, getFour } = await setUp(t, { only: relay });
    relay.forget();
    request().on('error', () => {});
    await nextEvent(pool, 'attempt');
    t.strictSame(await getFour(), FOUR);
  });

  t.test(`${scheme}: of kept sockets on two hosts, only the silent one's are dropped`, async (t) => {
    const [a, b] = [await relayed(t), await relayed(t)];
    let turn = 0;
    const route = () => (turn++ % 2 ? ['a', 'b'] : ['b', 'a']);
    const { web, getFour } = await setUp(t, { a, b }, { route, hedgeMs: 700 });
    skipAhead(t, 60_000);
    a.forget();
    t.strictSame([await getFour(), web.accepted], [FOUR, 6]);
  });

  t.test(`${scheme}: a request that waits for a ping can be aborted`, async (t) => {
    const relay = await relayed(t);
    const { request } = await setUp(t, { only: relay }, { hedgeMs: 600_000 });
    skipAhead(t, 60_000);
    relay.forget();
    const abort = new AbortController();
    const failed = once(request({ signal: abort.signal }), 'error');
    abort.abort();
    t.match(await within(failed, 'the abort'), [{ name: 'AbortError' }]);
  });

  t.test(`${scheme}: what Node throws after the ping is the request's error`, async (t) => {
    const { request } = await setUp(t, { only: sshd }, { hedgeMs: 10_000 });
    skipAhead(t, 60_000);
    const failed = once(request({ headers: { host: ['a', 'b'] } }), 'error');
    t.match(await within(failed, 'the error'), [{ code: 'ERR_INVALID_ARG_TYPE' }]);
  });

  t.test(`${scheme}: the cut of a reused socket is reported in the context of its request`, async (t) => {
    const relay = await relayed(t);
    const { request } = await setUp(t, { only: relay }, { hedgeMs: 10_000 });
    const storage = new AsyncLocalStorage();
    relay.connections[0].up.hold();
    const seen = new Promise((resolve) =>
      storage.run('present', () =>
        request()
          .on('socket', () => relay.connections[0].reset())
          .on('error', () => resolve(storage.getStore())),
      ),
    );
    t.equal(await within(seen, 'the cut'), 'present');
  });

  t.test(`${scheme}: a reused socket's events run in the context of its present request`, async (t) => {
    const { request } = await setUp(t, { only: sshd });
    const storage = new AsyncLocalStorage();
    for (const name of ['first', 'second']) {
      const seen = await storage.run(
        name,
        () =>
          new Promise((resolve) => {
            const outgoing = request().on('response', (response) => response.resume());
            outgoing.on('socket', (socket) =>
              socket.once('data', () => resolve([outgoing.reusedSocket, storage.getStore()])),
            );
          }),
      );
      t.strictSame(seen, [true, name]);
    }
  });
}
