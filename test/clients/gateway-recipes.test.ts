// Runs the code of docs/gateway.md as it stands on the page, and the files that it links to.
import { once } from 'node:events';
import dns from 'node:dns/promises';
import { isIP } from 'node:net';
import { join } from 'node:path';
import tls from 'node:tls';
import t from 'tap';
import { knownHosts } from 'tunnelpool';
import { createGateway } from '../../examples/gateway/express.js';
import { follow } from '../../examples/gateway/follow.js';
import { cutHttp10Download, gatewayScene, testGateway, testOnUnixSocket } from '../fixtures/gateways.js';
import { freePort, listen } from '../fixtures/listen.js';
import { hasIpv6 } from '../fixtures/needs.js';
import { saveBlocks } from '../fixtures/pages.js';
import { startRelay } from '../fixtures/relay.js';
import { NEVER_MS, own, poolOf, statesOf } from '../fixtures/scene.js';
import { fileWith } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { until, within } from '../fixtures/waits.js';

const folder = saveBlocks(t, 'docs/gateway.md');
const { createApp } = await import(join(folder, 'fastify.js'));
const sshd = await own(t, startSshd());
const logged = [];
console.error = (line) => void logged.push(line);

testGateway(t, sshd, async (t, { bastions, upstream, timeoutMs, waitMs, authority }) => {
  // NODE_EXTRA_CA_CERTS is read only when a process starts.
  const { createSecureContext } = tls;
  if (authority)
    t.capture(tls, 'createSecureContext', (options) => createSecureContext({ ...options, ca: authority.ca }));
  const pool = poolOf(t, sshd, { hosts: bastions, deadlines: { waitMs } });
  const { address } = await own(t, listen(createGateway(pool, new URL(upstream), timeoutMs)));
  return { url: `http://${address}` };
});

testOnUnixSocket(t, sshd, async (_t, pool, upstream) => createGateway(pool, upstream));

const shortRecipe = (t, waitMs) =>
  gatewayScene(t, sshd, async (t, { bastions, upstream }) => {
    const pool = poolOf(t, sshd, { hosts: bastions, deadlines: { waitMs } });
    await pool.ready({ count: 2 });
    const app = await createApp(pool, upstream);
    t.teardown(() => app.close());
    return { url: await app.listen({ host: '127.0.0.1', port: 0 }) };
  });

t.test('the short Fastify recipe uses the tunnel, and tells a client nothing of an outage', async (t) => {
  const { ask, webSocket, relays, serving } = await shortRecipe(t, 100);
  await serving();

  await Promise.all(relays.map((relay) => relay.close()));
  t.strictSame(await ask('/'), { status: 503, body: '' });
  const [code, reason] = await within(once(webSocket(), 'close'), 'the WebSocket to close');
  t.strictSame([code, String(reason)], [1011, '']);
});

t.test('the short Fastify recipe passes nothing that is cut as whole', async (t) => {
  const scene = await shortRecipe(t, NEVER_MS);
  const { upstream, send, ask, nextHeld, serving } = scene;
  const answer = send('/hold').then(
    (response) => [response.resume().statusCode, response.headers.etag].join(),
    (error) => error.code,
  );
  (await nextHeld()).socket.end('HTTP/1.1 200 OK\r\nETag: "a"\r\nContent-Length: 100\r\n\r\n');
  t.match(await answer, /^(502,|ECONNRESET)$/, "a 502 has none of the upstream's headers");

  t.match(await cutHttp10Download(scene), { code: 'ECONNRESET' }, 'an HTTP/1.0 client is reset');

  await serving();
  await upstream.close();
  t.strictSame(await ask('/'), { status: 502, body: '' });
});

t.test("a pool follows a name's addresses", async (t) => {
  const [echo, port] = [await own(t, startEcho()), await freePort('127.0.0.2')];
  const [a, b] = ['127.0.0.2', hasIpv6 ? '::1' : '127.0.0.3'];
  const [first, second] = await Promise.all([a, b].map((host) => own(t, startRelay(sshd, { host, port }))));
  const names = { 'bastions.test': [a] };
  // The system's resolver cannot be pointed at a test's name server.
  t.capture(dns, 'lookup', async (name) => {
    if (!names[name]) throw Object.assign(new Error(name), { code: 'ENOTFOUND' });
    return names[name].map((address) => ({ address, family: isIP(address) }));
  });
  const hostKeys = knownHosts({
    files: [fileWith(`[bastions.test]:${port} ${sshd.hostKeys[0].publicKey}\n`)],
  });
  const pool = poolOf(t, sshd, { hosts: [], hostKeys, drainMs: NEVER_MS });
  const stop = new AbortController();
  t.teardown(() => stop.abort());
  const following = follow(pool, { host: 'bastions.test', port }, stop.signal, 20);
  const has = (states) => until(() => JSON.stringify(statesOf(pool)) === JSON.stringify(states));
  const dial = (name) => pool.host(name).dial(echo.address);

  await has({ [a]: 'ready' });
  const kept = await dial(a);
  names['bastions.test'] = [b, a, a];
  await until(() => statesOf(pool)[b] === 'ready');
  t.ok(second.connections.length > 0, 'each host connects to its own address');

  delete names['bastions.test'];
  await until(() => logged.some((error) => error.code === 'ENOTFOUND'));
  t.strictSame(statesOf(pool), { [a]: 'ready', [b]: 'ready' }, 'a failed lookup removes nothing');

  names['bastions.test'] = [b];
  await until(() => statesOf(pool)[a] === 'draining');
  t.equal(await roundTrip(kept), 'hello', 'a socket has outlived the updates, and finishes in the drain');
  await has({ [b]: 'ready' });
  await within(first.connections[0].clientClosed, 'the old tunnel to close');
  t.equal(await roundTrip(await dial(b)), 'hello');
  stop.abort();
  await t.resolves(within(following, 'the loop to end'));
});
