// Clients that open their own sockets, and so reach the pool through a local port.
import { createServer, get } from 'node:https';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { forwardLocal } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { own } from '../fixtures/scene.js';

const bastion = await startBastion();
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();

t.test("behind a local forward, a certificate passes with the target's name as servername", async (t) => {
  const { key, cert } = issue('api.internal');
  const server = createServer({ key, cert }, (request, response) => response.end(request.socket.servername));
  const web = await own(t, listen(server));
  const forward = await own(t, forwardLocal(bastion.pool, { listen: 0, to: web.address }));
  const fetchWith = (options) =>
    new Promise((resolve, reject) => {
      get(`https://127.0.0.1:${forward.address.port}/`, { ca, agent: false, ...options }, resolve).on(
        'error',
        reject,
      );
    }).then(text);
  await t.rejects(fetchWith({}), { code: 'ERR_TLS_CERT_ALTNAME_INVALID' });
  t.equal(await fetchWith({ servername: 'api.internal' }), 'api.internal');
});
