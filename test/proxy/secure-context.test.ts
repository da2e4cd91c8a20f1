import { once } from 'node:events';
import { connect } from 'node:net';
import { connect as connectTls } from 'node:tls';
import t from 'tap';
import { serveHttpConnect } from 'tunnelpool/proxy';
import { makeCertificates } from '../fixtures/certificates.js';
import { needs } from '../fixtures/needs.js';
import { own } from '../fixtures/scene.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';

const [first, second] = [makeCertificates(), makeCertificates()].map(({ ca, issue }) => {
  const { key, cert } = issue('127.0.0.1', '::1');
  return { key, cert, ca };
});
const echo = await own(t, startEcho());
const dialer = { dial: async () => connect({ host: echo.host, port: echo.port, allowHalfOpen: true }) };

async function start(t, tls) {
  const proxy = await serveHttpConnect(dialer, { listen: 0, tls });
  t.teardown(() => proxy.close({ drainMs: 0 }));
  return proxy;
}

/** A stream to the echo server. */
function open({ address }, options) {
  const socket = connectTls({ ...address, ...options });
  socket.write(`CONNECT ${echo.address} HTTP/1.1\r\n\r\n`);
  return new Promise((resolve, reject) =>
    socket
      .once('data', () => resolve(socket))
      .on('error', reject)
      .on('close', () => reject(new Error('refused'))),
  );
}

t.test('a new certificate and CA hold for new clients, and cut no other', async (t) => {
  const proxy = await start(t, { ...first, requestCert: true });
  const early = await open(proxy, first);
  proxy.setSecureContext(second);
  t.equal(await roundTrip(await open(proxy, second)), 'hello');
  await t.rejects(open(proxy, { ...first, ca: second.ca }), 'a client of the old CA');
  await t.rejects(open(proxy, { ca: second.ca }), 'a client without a certificate');
  t.equal(await roundTrip(early), 'hello');
});

t.test('no client fails while the certificate changes', async (t) => {
  const proxy = await start(t, first);
  const trust = { ca: [first.ca, second.ca] };
  const opening = [];
  for (let turn = 0; turn < 20; turn++) {
    opening.push(open(proxy, trust).then(roundTrip));
    await new Promise(setImmediate);
    proxy.setSecureContext(turn % 2 ? first : second);
  }
  t.strictSame(await Promise.all(opening), Array(20).fill('hello'));
});

t.test('a client of the old CA cannot resume its session', async (t) => {
  const proxy = await start(t, { ...first, requestCert: true });
  const socket = connectTls({ ...proxy.address, ...first });
  socket.write(`CONNECT ${echo.address} HTTP/1.1\r\n\r\n`);
  const [session] = await once(socket.resume(), 'session');
  socket.on('error', () => {}).end();
  const resumed = await open(proxy, { ...first, session });
  t.ok(resumed.isSessionReused());
  await roundTrip(resumed);
  proxy.setSecureContext({ ca: second.ca });
  await t.rejects(open(proxy, { ...first, session }));
});

t.test('what is left out stays', async (t) => {
  const proxy = await start(t, { ...first, requestCert: true, minVersion: 'TLSv1.3' });
  proxy.setSecureContext({ ca: second.ca });
  proxy.setSecureContext({ key: second.key, cert: second.cert });
  t.equal(await roundTrip(await open(proxy, second)), 'hello');
  await t.rejects(open(proxy, { ...second, maxVersion: 'TLSv1.2' }));
});

t.test('both loopback addresses change', needs.ipv6, async (t) => {
  const proxy = await start(t, first);
  proxy.setSecureContext(second);
  t.equal(await roundTrip(await open(proxy, { ...second, host: '::1', checkServerIdentity() {} })), 'hello');
});

t.test('a change that cannot be used is refused, and changes nothing', async (t) => {
  const proxy = await start(t, { ...first, requestCert: true });
  for (const [changes, message] of [
    [null, /^tls must be an object/],
    [{ key: second.key }, /^tls cannot be used/],
    [{ requestCert: false }, /unknown option "requestCert"/],
    [{ cert: '' }, /^tls needs key and cert/],
    [{ ca: '' }, /^tls.ca is empty/],
    [{ ca: undefined }, /^tls.ca is empty/],
  ]) {
    t.throws(() => proxy.setSecureContext(changes), { reason: 'config', message });
  }
  t.equal(await roundTrip(await open(proxy, first)), 'hello');
  proxy.setSecureContext({});
  t.equal(await roundTrip(await open(proxy, first)), 'hello');

  const plain = await start(t, undefined);
  t.throws(() => plain.setSecureContext(first), { reason: 'config', message: /^tls was not given/ });
});
