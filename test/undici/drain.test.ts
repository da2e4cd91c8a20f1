// The drain's limit is out of reach, so a client that kept its sockets busy would hold it for ever.
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { text as readText } from 'node:stream/consumers';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { httpAgent, httpsAgent, undiciConnector } from 'tunnelpool/http';
import { createDispatcher } from 'tunnelpool/undici';
import { Agent } from 'undici';
import { named, NEVER_MS } from '../fixtures/scene.js';
import { nextEvent, record, until, within } from '../fixtures/waits.js';
import { startDispatcherScene } from './scene.js';

const { setUp, ca, sshd, echo, readyPool } = await startDispatcherScene(t);

const byAgent = (client, makeAgent) => (t, pool, limit) => {
  const agent = makeAgent(pool, { ca, maxSockets: limit });
  t.teardown(() => agent.destroy());
  return async (origin, path, method) =>
    readText((await once(client.request(origin + path, { agent, method }).end(), 'response'))[0]);
};
const byUndici = (make) => (t, pool, limit) => {
  const dispatcher = make(pool, limit);
  t.teardown(() => dispatcher.destroy());
  return async (origin, path, method) => (await dispatcher.request({ origin, path, method })).body.text();
};
const dispatcher = (allowH2) =>
  byUndici((pool, connections) =>
    createDispatcher(pool, { tls: { ca }, allowH2, connections, replay: false, keepAliveTimeout: NEVER_MS }),
  );
const connector = byUndici(
  (pool, connections) => new Agent({ connect: undiciConnector(pool, { ca }), connections }),
);
const h2Connector = byUndici(
  (pool, connections) =>
    new Agent({ connect: undiciConnector(pool, { ca, ALPNProtocols: ['h2'] }), allowH2: true, connections }),
);

for (const [name, protocol, makeClient] of [
  ['httpAgent', 'http', byAgent(http, httpAgent)],
  ['httpsAgent', 'https', byAgent(https, httpsAgent)],
  ['the dispatcher', 'http', dispatcher(false)],
  ['the dispatcher', 'h2', dispatcher(true)],
  ['undiciConnector', 'http', connector],
  ['undiciConnector', 'https', connector],
  ['undiciConnector', 'h2', h2Connector],
]) {
  t.test(`${name}, ${protocol}: update and reconnect fail no request under load`, async (t) => {
    const { b, pool, web, origin } = await setUp(t, protocol, {}, { drainMs: NEVER_MS });
    web.server.on('request', (_, response) => setTimeout(() => response.end('done'), 10));
    // Half of the callers wait in line, and would take over a socket as soon as it is free.
    const send = makeClient(t, pool, 4);
    let [running, answers] = [true, 0];
    const callers = Array.from({ length: 8 }, async (_, index) => {
      for (; running; answers++) await send(origin, '/work', index % 2 ? 'POST' : 'GET');
    });
    const change = async () => {
      await until(() => answers > 16);
      const closed = nextEvent(pool, 'state', { host: 'a', to: 'closed' });
      pool.update(named({ b }));
      await closed;
      await within(pool.reconnect('b'), 'the drain');
      answers = 0;
      await until(() => answers > 16);
    };
    await t.resolves(Promise.all([change().finally(() => (running = false)), ...callers]));
  });

  t.test(
    `${name}, ${protocol}: an idle socket closes at once, and a busy one after its response`,
    async (t) => {
      const { pool, web, seen, origin } = await setUp(t, protocol, {}, { drainMs: NEVER_MS });
      const send = makeClient(t, pool);
      const slow = send(origin, '/slow', 'POST');
      await until(() => seen[0]);
      await send(origin, '/', 'POST');
      t.equal(web.sockets.size, 2);
      const drained = pool.reconnect('a');
      await until(() => web.sockets.size === 1);
      seen[0].response.end('slow');
      t.equal(await slow, 'slow');
      await within(drained, 'the drain');
    },
  );
}

t.test('each kind of socket is told once, and works on', async (t) => {
  const pool = await readyPool(t, { only: sshd }, { drainMs: NEVER_MS });
  const sockets = [await pool.dial(echo.address), createSocket(pool).connect(echo.port, echo.host)];
  await once(sockets[1], 'connect');
  const events = sockets.map((socket) => record(socket, 'draining'));
  t.strictSame(
    sockets.map(({ draining }) => draining),
    [false, false],
  );
  const closed = Promise.all([pool.close(), pool.close()]);
  t.strictSame(
    sockets.map(({ draining }) => draining),
    [true, true],
  );
  t.strictSame(await Promise.all(sockets.map((socket) => readText(socket.end('on')))), ['on', 'on']);
  await closed;
  t.strictSame(
    events.map(({ length }) => length),
    [1, 1],
  );
});
