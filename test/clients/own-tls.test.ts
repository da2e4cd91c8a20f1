// Callers who put TLS on a pool's socket themselves. test/socket/under-tls.test.ts compares that with plain TCP.
import { once } from 'node:events';
import { createSecureServer, createServer } from 'node:http2';
import { connect as connectTls, createServer as createTlsServer } from 'node:tls';
import t from 'tap';
import { connectHttp2 } from '../../examples/clients/http2.js';
import { caughtUp } from '../fixtures/barriers.js';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { digestOf, readText, seededDigest, seededStream } from '../fixtures/targets.js';
import { record, rejection, until } from '../fixtures/waits.js';

const bastion = await startBastion();
const { pool } = bastion;
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost');

t.test('a program that keeps the lower socket half-open gets every byte too', async (t) => {
  const server = await listen(
    createTlsServer({ key, cert }, (peer) => seededStream(5000).pipe(peer.resume())),
  );
  t.teardown(() => server.close());
  const socket = await pool.dial(server.address, { allowHalfOpen: true });
  const secure = connectTls({ socket, servername: 'localhost', ca });
  secure.allowHalfOpen = false;
  const errors = record(secure, 'error');
  await once(socket, 'end');
  await caughtUp(bastion);
  t.same(await digestOf(secure), seededDigest(5000));
  await until(() => secure.closed);
  await bastion.noOpenSockets();
  t.same(errors, []);
});

for (const scheme of ['https', 'http']) {
  t.test(`node:http2 over ${scheme} carries streams, fails a cut one, and connects again`, async (t) => {
    const answer = ({ url, stream }, response) => {
      if (url !== '/part') return seededStream(1e6).pipe(response);
      response.write('part');
      // After this, Node takes a reset for the end of every response.
      stream.session.goaway();
    };
    const server = await listen(
      scheme === 'https' ? createSecureServer({ key, cert }, answer) : createServer(answer),
    );
    t.teardown(() => server.close());
    const open = () => connectHttp2(pool, `${scheme}://localhost:${server.port}`, { ca });
    const download = (session) => digestOf(session.request({ ':path': '/' }));

    const first = open();
    const errors = record(first, 'error');
    t.same(await Promise.all([download(first), download(first)]), [seededDigest(1e6), seededDigest(1e6)]);
    const part = first.request({ ':path': '/part' });
    await Promise.all([once(part, 'response'), once(first, 'goaway')]);
    const failure = rejection(readText(part));
    await bastion.reconnect();
    t.match(await failure, { reason: 'lost' });
    t.match(await until(() => errors[0]), { reason: 'lost' });

    const second = open();
    t.same(await download(second), seededDigest(1e6));
    second.close();
    await bastion.noOpenSockets();
  });
}

t.test('node:http2 checks an IP origin against the certificate, and names no server', async (t) => {
  const secure = createSecureServer(issue('127.0.0.1'), (request, response) =>
    response.end(String(request.socket.servername)),
  );
  const server = await listen(secure);
  t.teardown(() => server.close());
  const session = connectHttp2(pool, `https://127.0.0.1:${server.port}`, { ca });
  t.teardown(() => session.destroy());
  t.equal(await readText(session.request({ ':path': '/' })), 'false');
  session.destroy();
});
