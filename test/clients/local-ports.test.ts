// Clients that open their own sockets, and so reach the pool through a local port.
import { createServer, get } from 'node:https';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { Client, credentials, Server, ServerCredentials } from '@grpc/grpc-js';
import t from 'tap';
import { forwardLocal, serveHttpConnect } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { own } from '../fixtures/scene.js';

const bastion = await startBastion();
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();

t.test('grpc-js, with TLS, through an HTTP CONNECT proxy', async (t) => {
  const { key, cert } = issue('localhost');
  const server = new Server();
  server.register(
    '/Greeter/Greet',
    (call, reply) => reply(null, `hello ${call.request} at ${call.getHost()}`),
    Buffer.from,
    String,
    'unary',
  );
  const keys = ServerCredentials.createSsl(null, [
    { private_key: Buffer.from(key), cert_chain: Buffer.from(cert) },
  ]);
  const port = await promisify(server.bindAsync).call(server, '127.0.0.1:0', keys);

  const proxy = await own(t, serveHttpConnect(bastion.pool, { listen: 0 }));
  const client = new Client(`127.0.0.1:${proxy.address.port}`, credentials.createSsl(Buffer.from(ca)), {
    'grpc.http_connect_target': `dns:localhost:${port}`,
    'grpc.default_authority': `localhost:${port}`,
    'grpc.enable_http_proxy': 0,
  });
  t.teardown(() => (client.close(), server.forceShutdown(), bastion.noOpenSockets()));
  const call = promisify(client.makeUnaryRequest).bind(client);
  t.equal(await call('/Greeter/Greet', Buffer.from, String, 'there'), `hello there at localhost:${port}`);
  t.equal(bastion.openSockets(), 1);
});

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
