import { setTimeout as sleep } from 'node:timers/promises';
import got from 'got';
import t from 'tap';
import { httpAgent, httpsAgent } from 'tunnelpool/http';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { heldDialer } from '../fixtures/dialers.js';
import { freePort } from '../fixtures/listen.js';
import { NEVER_MS, own } from '../fixtures/scene.js';
import { startTarget } from '../fixtures/targets.js';
import { rejection } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const { pool } = await own(t, startBastion());
const { ca, issue } = makeCertificates();
const LOOKUP_MS = 100;

const through = (dialer, timeout) =>
  got.extend({
    agent: { http: httpAgent(dialer, { keepAlive: false }), https: httpsAgent(dialer, { keepAlive: false }) },
    https: { certificateAuthority: ca },
    retry: { limit: 0 },
    timeout,
  });

for (const [scheme, tls] of [['http'], ['https', issue('localhost')]]) {
  t.test(`${scheme}: a lookup timeout does not cut a response that takes longer`, async (t) => {
    const web = await own(t, startWeb(tls));
    // Timers fire in order, so got's would come first.
    web.server.on('request', (_, response) => sleep(2 * LOOKUP_MS).then(() => response.end('late')));
    const client = through(pool, {
      lookup: LOOKUP_MS,
      connect: NEVER_MS,
      secureConnect: NEVER_MS,
      send: NEVER_MS,
    });
    t.equal(await client(`${scheme}://localhost:${web.port}/never`).text(), 'late');
  });

  t.test(`${scheme}: a refusal names the target`, async (t) => {
    const port = await freePort();
    const { code, cause } = await rejection(
      through(pool, { lookup: NEVER_MS })(`${scheme}://localhost:${port}`),
    );
    t.strictSame(
      [code, cause.syscall, cause.address, cause.port],
      ['ECONNREFUSED', 'connect', 'localhost', port],
    );
  });

  t.test(`${scheme}: the connect timeout bounds a dial`, async (t) => {
    for (const host of ['localhost', '127.0.0.1']) {
      const dialer = heldDialer();
      const client = through(dialer, { lookup: NEVER_MS, connect: 1 });
      t.match(await rejection(client(`${scheme}://${host}/`)), { code: 'ETIMEDOUT', event: 'connect' });
      t.ok(dialer.dials[0].options.signal.aborted, 'the dial is cancelled');
    }
  });
}

t.test('the secureConnect timeout bounds a handshake', async (t) => {
  const mute = await own(
    t,
    startTarget((socket) => socket.resume()),
  );
  const request = through(pool, { secureConnect: 1 })(`https://${mute.address}/`);
  t.match(await rejection(request), { code: 'ETIMEDOUT', event: 'secureConnect' });
});
