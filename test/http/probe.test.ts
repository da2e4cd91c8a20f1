import t from 'tap';
import { httpProbe } from 'tunnelpool/http';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { freePort } from '../fixtures/listen.js';
import { startHttp } from '../fixtures/targets.js';
import { nextEvent, rejection } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const bastion = await startBastion();
const web = await startWeb();
t.teardown(() => Promise.all([bastion.close(), web.close()]));
t.afterEach(() => bastion.noOpenSockets());

const probe = (url, { tls, signal = new AbortController().signal } = {}) =>
  httpProbe(url, tls)({ dialer: bastion.pool, host: 'bastion', signal });

t.test('passes on 2xx alone, without waiting for the body', async (t) => {
  for (const path of ['status/200', 'status/204', 'status/299', 'part', 'unframed/whole']) {
    await t.resolves(probe(new URL(`http://${web.address}/${path}`)));
  }
  for (const status of [301, 404, 503]) {
    await t.rejects(probe(`http://${web.address}/status/${status}`), new RegExp(`answered ${status}`));
  }
  await t.rejects(probe(`http://127.0.0.1:${await freePort()}/`), { reason: 'target-unreachable' });
});

t.test('keeps a password and a query out of its error', async (t) => {
  const { message } = await rejection(probe(`http://me:secret@${web.address}/status/500?token=secret`));
  t.equal(message, `GET http://${web.address}/status/500 answered 500 Internal Server Error`);
});

t.test("ends with its signal's reason", async (t) => {
  const stop = new AbortController();
  web.server.once('request', () => stop.abort(new Error('enough')));
  await t.rejects(probe(`http://${web.address}/never`, stop), /enough/);
  await t.rejects(probe(`http://${web.address}/`, stop), /enough/);
});

t.test('verifies the target, and presents a client certificate', async (t) => {
  const { ca, issue } = makeCertificates();
  const { key, cert } = issue('127.0.0.1');
  const secure = await startWeb({ key, cert, ca, requestCert: true });
  t.teardown(() => secure.close());
  const url = `https://${secure.address}/`;
  await t.resolves(probe(url, { tls: { ca, key, cert } }));
  await t.rejects(probe(url, { tls: { ca } }), { code: /CERTIFICATE_REQUIRED|ECONNRESET|EPIPE/ });
  await t.rejects(probe(url, { tls: { key, cert } }), { code: /SELF_SIGNED|UNABLE_TO_VERIFY/ });
});

t.test('as a health check, it evicts a host while the target is sick', async (t) => {
  let status = 200;
  const target = await startHttp((_, response) => response.writeHead(status).end());
  const own = await startBastion({
    healthCheck: { probe: httpProbe(`http://${target.address}/`), intervalMs: 30, failures: 2 },
  });
  t.teardown(() => Promise.all([own.close(), target.close()]));
  status = 503;
  const { error } = await nextEvent(own.pool, 'state', { from: 'ready' });
  t.match(error, { reason: 'unhealthy', message: /answered 503/ });
  status = 200;
  await nextEvent(own.pool, 'state', { to: 'ready' });
});
