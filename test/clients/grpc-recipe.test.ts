// The gRPC recipe of docs/clients.md.
import { createServer } from 'node:net';
import { promisify } from 'node:util';
import t from 'tap';
import { makeCertificates } from '../fixtures/certificates.js';
import { runRecipe } from '../fixtures/clients-page.js';
import { freePort, listen } from '../fixtures/listen.js';
import { isError, own } from '../fixtures/scene.js';
import { rejection, until } from '../fixtures/waits.js';

const { caFile, issue } = makeCertificates();
// grpc-js reads this as it loads.
process.env.GRPC_DEFAULT_SSL_ROOTS_FILE_PATH = caFile;
const { Client, credentials, Server, ServerCredentials, status } = await import('@grpc/grpc-js');

const server = new Server();
t.teardown(() => server.forceShutdown());
server.register('/Greeter/Greet', (call, reply) => reply(null, call.getHost()), Buffer.from, String, 'unary');
const { key, cert } = issue('api.internal', 'localhost');
const keys = ServerCredentials.createSsl(null, [
  { private_key: Buffer.from(key), cert_chain: Buffer.from(cert) },
]);
const port = await promisify(server.bindAsync).call(server, '127.0.0.1:0', keys);

const greet = (client) =>
  promisify(client.makeUnaryRequest).call(client, '/Greeter/Greet', Buffer.from, String, 'hello');

async function channelTo(t, address) {
  const recipe = await runRecipe(t, 'gRPC', ['client', 'proxy'], { 'api.internal:443': address });
  const { client, proxy } = recipe.exports;
  t.teardown(() => (client.close(), proxy.close({ drainMs: 0 })));
  return { ...recipe, client, proxy };
}

t.test("a channel connects only to its proxy, also after a cut, and ignores the environment's", async (t) => {
  const otherProxy = await own(t, listen(createServer((socket) => socket.destroy())));
  Object.assign(process.env, { grpc_proxy: `http://${otherProxy.address}`, no_grpc_proxy: 'localhost' });
  const { client, proxy, bastion, direct } = await channelTo(t, `api.internal:${port}`);
  t.equal(await greet(client), `api.internal:${port}`);
  await bastion.reconnect();
  t.equal(await until(() => greet(client).catch(() => undefined)), `api.internal:${port}`);
  t.strictSame([...new Set(direct)], [proxy.address.port]);

  const other = new Client(`localhost:${port}`, credentials.createSsl());
  t.teardown(() => other.close());
  t.equal(await greet(other), `localhost:${port}`);
  t.ok(direct.includes(port), 'another channel connects directly');
});

t.test("the certificate must have the target's name", async (t) => {
  const { client } = await channelTo(t, `db.internal:${port}`);
  t.match(await rejection(greet(client)), { code: status.UNAVAILABLE, message: /db\.internal.*altnames/ });
});

t.test('a refused dial is UNAVAILABLE, and onError says why', async (t) => {
  const { client, logged } = await channelTo(t, `api.internal:${await freePort()}`);
  t.equal((await rejection(greet(client))).code, status.UNAVAILABLE);
  isError(t, await until(() => logged[0]), { reason: 'target-unreachable' });
});
