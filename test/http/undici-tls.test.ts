// The connector's choice of a server name, and its TLS sessions.
import { once } from 'node:events';
import { createServer } from 'node:https';
import t from 'tap';
import { undiciConnector } from 'tunnelpool/http';
import { Agent, buildConnector, request } from 'undici';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { own } from '../fixtures/scene.js';

const { pool } = await own(t, startBastion());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost', 'option.test', 'request.test', 'header.test');

/** All share their ticket keys, so each would resume any session that it was offered. */
function startServer(t, options) {
  const server = createServer(
    { key, cert, ticketKeys: Buffer.alloc(48, 1), ...options },
    ({ socket }, response) =>
      response.end(JSON.stringify({ name: socket.servername, resumed: socket.isSessionReused() })),
  );
  return own(t, listen(server));
}

/** Each request has a connection of its own. */
function clientOf(t, connect) {
  const dispatcher = new Agent({ connect });
  t.teardown(() => dispatcher.destroy());
  return async ({ port }, { host = 'localhost', ...options } = {}) =>
    (await request(`https://${host}:${port}`, { dispatcher, reset: true, ...options })).body.json();
}

async function resumptions(get, ...calls) {
  const resumed = [];
  for (const call of calls) resumed.push((await get(...[call].flat())).resumed);
  return resumed;
}

t.test("the server name is the one that undici's own connector sends", async (t) => {
  const server = await startServer(t);
  const [option, headers] = [{ servername: 'option.test' }, { host: 'header.test' }];
  for (const [tls, options, name] of [
    [{}, {}, 'localhost'],
    [option, {}, 'option.test'],
    [option, { host: '127.0.0.1' }, 'option.test'],
    [option, { headers }, 'header.test'],
    [option, { headers, servername: 'request.test' }, 'request.test'],
    [{ rejectUnauthorized: false }, { host: '127.0.0.1' }, false],
  ]) {
    const names = [];
    for (const connect of [buildConnector({ ca, ...tls }), undiciConnector(pool, { ca, ...tls })])
      names.push((await clientOf(t, connect)(server, options)).name);
    t.strictSame(names, [name, name]);
  }
  t.equal((await clientOf(t, undiciConnector(pool, { ca, servername: '' }))(server)).name, false);
});

for (const maxVersion of ['TLSv1.2', 'TLSv1.3']) {
  t.test(`${maxVersion}: a session is resumed, and offered to no other port, host or name`, async (t) => {
    const [one, two] = [await startServer(t, { maxVersion }), await startServer(t, { maxVersion })];
    const get = clientOf(t, undiciConnector(pool, { ca }));
    const targets = [
      one,
      two,
      [one, { servername: 'request.test' }],
      [one, { host: '127.0.0.1', servername: 'localhost' }],
    ];
    t.strictSame(await resumptions(get, ...targets), [false, false, false, false]);
    t.strictSame(await resumptions(get, ...targets), [true, true, true, true]);
    for (const attempt of ['first', 'second'])
      await t.rejects(
        get(one, { servername: 'wrong.test' }),
        { code: 'ERR_TLS_CERT_ALTNAME_INVALID' },
        attempt,
      );
    t.equal(
      (await clientOf(t, undiciConnector(pool, { ca }))(one)).resumed,
      false,
      'nor by another connector',
    );
  });
}

t.test('maxCachedSessions bounds the sessions', async (t) => {
  const [a, b, c] = [await startServer(t), await startServer(t), await startServer(t)];
  const keeping = (maxCachedSessions) => clientOf(t, undiciConnector(pool, { ca, maxCachedSessions }));
  t.strictSame(await resumptions(keeping(2), a, b, c, b, a), [false, false, false, true, false]);
  t.strictSame(await resumptions(keeping(0), a, a), [false, false]);
  for (const bad of [-1, 1.5, '2'])
    t.throws(() => keeping(bad), { reason: 'config', message: /^tls.maxCachedSessions must be/ });
});

t.test("a caller's own session is used", async (t) => {
  const server = await startServer(t);
  const origin = { protocol: 'https:', hostname: 'localhost', port: String(server.port) };
  const [session] = await new Promise((resolve, reject) =>
    undiciConnector(pool, { ca })(origin, (error, socket) =>
      error ? reject(error) : resolve(once(socket.resume(), 'session').finally(() => socket.destroy())),
    ),
  );
  t.equal((await clientOf(t, undiciConnector(pool, { ca, session }))(server)).resumed, true);
});

t.test('a session is forgotten once a handshake with it has failed', async (t) => {
  const server = await startServer(t);
  const get = clientOf(t, undiciConnector(pool, { ca }));
  t.strictSame(await resumptions(get, server, server, server), [false, true, true]);
  server.server.once('connection', (socket) => socket.destroy());
  await t.rejects(get(server));
  t.strictSame(await resumptions(get, server, server), [false, true]);
});
