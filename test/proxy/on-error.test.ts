import { once } from 'node:events';
import { connect as connectTls } from 'node:tls';
import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { forwardLocal, forwardRemote, serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { failingDialer, heldDialer } from '../fixtures/dialers.js';
import { freePort } from '../fixtures/listen.js';
import { ask, clientOf, connectRequest, socksRequest } from '../fixtures/proxy-clients.js';
import { isError, own } from '../fixtures/scene.js';
import { startEcho } from '../fixtures/targets.js';
import { rejection, until } from '../fixtures/waits.js';

const bastion = await own(t, startBastion());
const { pool } = bastion;
const echo = await own(t, startEcho());
const nowhere = `127.0.0.1:${await freePort()}`;

async function start(t, serve, dialer, options) {
  const errors = [];
  const listener = await serve(dialer, { listen: 0, onError: (error) => errors.push(error), ...options });
  t.teardown(() => listener.close({ drainMs: 0 }));
  return { listener, errors, reasons: () => errors.map(({ reason }) => reason) };
}

const closed = (socket) =>
  new Promise((resolve) =>
    socket
      .on('error', () => {})
      .on('close', resolve)
      .resume(),
  );

async function served(listener) {
  const client = clientOf(listener).on('error', () => {});
  client.write('x');
  await once(client, 'data');
  return client;
}

t.test("a failed dial is reported with the dialer's own TunnelError", async (t) => {
  const error = new TunnelError('auth', 'refused');
  const forward = await start(t, forwardLocal, failingDialer(error), { to: nowhere });
  await rejection(ask(forward.listener, 'x'));
  t.equal(forward.errors.length, 1);
  t.equal(forward.errors[0], error);

  const cause = new Error('secret');
  const proxy = await start(t, serveSocks5, failingDialer(cause));
  await ask(proxy.listener, socksRequest('127.0.0.1', 1));
  isError(t, proxy.errors[0], { reason: 'target-unreachable', cause });
  t.notMatch(proxy.errors[0].message, /secret/);
});

t.test('forwardRemote reports a target that it cannot reach', async (t) => {
  const { listener, errors } = await start(t, forwardRemote, pool.host('bastion'), { to: nowhere });
  await closed(clientOf(listener).end());
  await bastion.noOpenSockets();
  t.equal(errors.length, 1);
  isError(t, errors[0], { reason: 'target-unreachable', code: 'ECONNREFUSED' });
});

t.test('a proxy reports each client that it turns away, and none that says nothing', async (t) => {
  const allow = ({ port }) => port !== 1;
  const credentials = { username: 'a', password: 'b' };
  const login = `Proxy-Authorization: Basic ${btoa('a:b')}`;
  const http = await start(t, serveHttpConnect, pool, { allow, credentials });
  const targets = ['127.0.0.1:1', nowhere, echo.address].map((target) => connectRequest(target, login));
  for (const request of ['', 'junk\r\n\r\n', 'CONN', connectRequest(nowhere), ...targets])
    await ask(http.listener, request);
  t.strictSame(http.reasons(), ['protocol', 'protocol', 'auth', 'target-prohibited', 'target-unreachable']);

  const socks = await start(t, serveSocks5, pool, { credentials });
  for (const request of ['', 'junk', socksRequest('127.0.0.1', 1)]) await ask(socks.listener, request);
  t.strictSame(socks.reasons(), ['protocol', 'auth']);
});

t.test('a failed TLS handshake is reported', async (t) => {
  const authority = makeCertificates();
  const stranger = makeCertificates().issue('stranger');
  const tls = { ...authority.issue('127.0.0.1'), requestCert: true, ca: authority.ca };
  const { listener, errors, reasons } = await start(t, serveHttpConnect, pool, { tls });
  await closed(clientOf(listener).end());
  await closed(clientOf(listener).end(connectRequest(nowhere)));
  await closed(connectTls({ ...listener.address, ...stranger, rejectUnauthorized: false }));
  await until(() => errors.length >= 2);
  t.strictSame(reasons(), ['protocol', 'auth']);
});

t.test('a stream that a lost tunnel cuts is reported once', async (t) => {
  const local = await start(t, forwardLocal, pool, { to: echo.address });
  const remote = await start(t, forwardRemote, pool.host('bastion'), { to: echo.address });
  const clients = [await served(local.listener), await served(remote.listener)];
  await bastion.reconnect();
  for (const client of clients) client.destroy();
  await Promise.all([local.listener.close(), remote.listener.close()]);
  t.strictSame([local.reasons(), remote.reasons()], [['lost'], ['lost']]);
});

t.test("a client's own reset, and what close cuts, are not reported", async (t) => {
  const { listener, errors } = await start(t, forwardLocal, pool, { to: echo.address });
  (await served(listener)).resetAndDestroy();
  await bastion.noOpenSockets();
  await Promise.all([closed(await served(listener)), listener.close({ drainMs: 0 })]);

  const dialer = heldDialer();
  const waiting = await start(t, forwardLocal, dialer, { to: nowhere });
  const client = clientOf(waiting.listener);
  await until(() => dialer.dials.length > 0 && !client.connecting);
  client.resetAndDestroy();
  await waiting.listener.close();
  t.strictSame([errors, waiting.errors], [[], []]);
});

t.test('an onError that throws or rejects becomes a warning', async (t) => {
  const warnings = t.capture(process, 'emitWarning');
  const boom = () => {
    throw new Error('boom');
  };
  for (const onError of [boom, async () => boom()]) {
    const { listener } = await start(t, serveHttpConnect, pool, { onError });
    t.match(String(await ask(listener, connectRequest(nowhere))), /^HTTP\/1.1 502/);
    t.match(warnings(), [{ args: [/onError threw: boom/] }]);
  }
  await t.rejects(forwardLocal(pool, { listen: 0, to: nowhere, onError: 1 }), { option: 'onError' });
});

t.test('disposing of a listener closes it', async (t) => {
  for (const serve of [forwardLocal, forwardRemote]) {
    const { listener } = await start(t, serve, pool.host('bastion'), { to: echo.address });
    await listener[Symbol.asyncDispose]();
    await until(async () => (await ask(listener, '').catch((error) => error)).code === 'ECONNREFUSED');
    t.pass(serve.name);
  }
});
