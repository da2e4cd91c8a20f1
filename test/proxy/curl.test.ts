import { once } from 'node:events';
import { join } from 'node:path';
import t from 'tap';
import { createPool } from 'tunnelpool';
import { forwardLocal, serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { freePort } from '../fixtures/listen.js';
import { needs } from '../fixtures/needs.js';
import { tempDir } from '../fixtures/processes.js';
import { ask, connectRequest, curl, portOf } from '../fixtures/proxy-clients.js';
import { own } from '../fixtures/scene.js';
import { startHttp, startTarget } from '../fixtures/targets.js';
import { record, until } from '../fixtures/waits.js';

const bastion = await startBastion();
const { pool } = bastion;
const web = await startHttp();
t.teardown(() => Promise.all([bastion.close(), web.close()]));

const url = `http://${web.address}/a`;
const hello = { code: 0, stdout: /^hello from \/a$/ };
const authority = makeCertificates();
const { key, cert } = authority.issue('127.0.0.1');

async function proxyAt(t, starting) {
  const listener = await starting;
  t.teardown(() => listener.close({ drainMs: 0 }));
  return `127.0.0.1:${portOf(listener)}`;
}

t.test('SOCKS5 takes names, IPv4 and IPv6, across a reconnect', needs.ipv6, async (t) => {
  const web6 = await own(t, startHttp(undefined, { host: '::1' }));
  const at = await proxyAt(t, serveSocks5(pool, { listen: 0 }));
  const dials = record(pool, 'dial');
  t.match(await curl('-x', `socks5h://${at}`, `http://localhost:${web.port}/a`), hello);
  await bastion.reconnect();
  t.match(await curl('-x', `socks5://${at}`, url), hello);
  t.match(await curl('-x', `socks5://${at}`, `http://${web6.address}/a`), hello);
  t.same(
    dials.map(({ target }) => target),
    [`localhost:${web.port}`, web.address, web6.address],
  );
  t.match(await curl('-x', `socks5://${at}`, `http://127.0.0.1:${await freePort()}`), {
    code: 97,
    stderr: /\(5\)/,
  });
});

t.test('SOCKS5 checks the user and password', async (t) => {
  const credentials = { username: 'me', password: 'pä:ss' };
  const proxy = ['-x', `socks5://${await proxyAt(t, serveSocks5(pool, { listen: 0, credentials }))}`];
  t.match(await curl(...proxy, '-U', 'me:pä:ss', url), hello);
  t.match(await curl(...proxy, '-U', 'me:wrong', url), { code: 97, stderr: /rejected/ });
  t.match(await curl(...proxy, url), { code: 97, stderr: /No authentication method/ });
});

t.test('HTTP CONNECT checks the user and password, across a reconnect', needs.ipv6, async (t) => {
  const web6 = await own(t, startHttp(undefined, { host: '::1' }));
  const credentials = { username: 'me', password: 'pä:ss' };
  const proxy = ['-px', `http://${await proxyAt(t, serveHttpConnect(pool, { listen: 0, credentials }))}`];
  t.match(await curl(...proxy, '-U', 'me:pä:ss', url), hello);
  await bastion.reconnect();
  t.match(await curl(...proxy, '-U', 'me:pä:ss', '--proxy-anyauth', `http://${web6.address}/a`), hello);
  t.match(await curl(...proxy, '-U', 'me:wrong', url), { code: 56, stderr: /407/ });
});

t.test('HTTP CONNECT over TLS', async (t) => {
  const at = await proxyAt(t, serveHttpConnect(pool, { listen: 0, tls: { key, cert } }));
  t.not((await curl('-px', `http://${at}`, url)).code, 0, 'a client without TLS fails');
  t.match(await curl('-px', `https://${at}`, '--proxy-cacert', authority.caFile, url), hello);
});

t.test('HTTP CONNECT over mutual TLS dials only for a certificate of its CA', async (t) => {
  const tls = { key, cert, ca: authority.ca, requestCert: true };
  const at = await proxyAt(t, serveHttpConnect(pool, { listen: 0, tls }));
  const proxy = ['-px', `https://${at}`, '--proxy-cacert', authority.caFile];
  const as = ({ certFile, keyFile }) => ['--proxy-cert', certFile, '--proxy-key', keyFile];
  const dials = record(pool, 'dial');
  t.not((await curl(...proxy, url)).code, 0);
  t.not((await curl(...proxy, ...as(makeCertificates().issue('client')), url)).code, 0);
  t.same(dials, []);
  t.match(await curl(...proxy, ...as(authority.issue('client')), url), hello);
});

t.test('both proxies serve a unix socket', async (t) => {
  const [socksPath, httpPath] = [join(tempDir(), 'socks'), join(tempDir(), 'http')];
  const listeners = [
    await serveSocks5(pool, { listen: socksPath }),
    await serveHttpConnect(pool, { listen: httpPath }),
  ];
  t.teardown(() => Promise.all(listeners.map((listener) => listener.close())));
  t.match(await curl('-x', `socks5h://localhost${socksPath}`, url), hello);
  // curl reaches no HTTP proxy by a path, so a forward stands between them.
  const at = await proxyAt(t, forwardLocal(pool, { listen: 0, to: httpPath }));
  t.match(await curl('-px', `http://${at}`, url), hello);
});

t.test('curl fails when a download of unknown length is cut', async (t) => {
  const endless = await startTarget((socket) =>
    socket.once('data', () => socket.write('HTTP/1.0 200 OK\r\n\r\npart')),
  );
  t.teardown(() => endless.close());
  let socket;
  const dialer = { dial: async (to, options) => (socket = await pool.dial(to, options)) };
  const at = await proxyAt(t, serveSocks5(dialer, { listen: 0 }));
  const download = curl('-x', `socks5://${at}`, `http://${endless.address}`);
  await once(endless.server, 'connection');
  await until(() => socket?.bytesRead > 0);
  await bastion.reconnect();
  t.match(await download, { code: 56, stderr: /reset by peer/ });
});

t.test("a real host's refusals choose the reason phrase, which does not name the host", async (t) => {
  const closed = `127.0.0.1:${await freePort()}`;
  const strict = await startBastion(
    { deadlines: { dialMs: 2000 } },
    { flavour: 'openssh', config: [`PermitOpen ${closed}`] },
  );
  const listener = await serveHttpConnect(strict.pool, { listen: 0 });
  t.teardown(() => Promise.all([listener.close(), strict.close()]));
  const answer = async (target) => String(await ask(listener, connectRequest(target))).split('\r\n')[0];
  t.equal(await answer(web.address), `HTTP/1.1 403 not allowed to connect to ${web.address}`);
  t.equal(await answer(closed), `HTTP/1.1 502 could not connect to ${closed}`);
  await strict.sshd.stop();
  t.equal(await answer(closed), `HTTP/1.1 503 no tunnel is up for ${closed}`);
});

t.test("what a pool's auth function throws does not reach a client", async (t) => {
  const auth = () => Promise.reject(new Error('the vault refused the token s3cret'));
  const pool = createPool({
    ...bastion.sshd.options,
    hosts: [bastion.sshd.address],
    auth,
    deadlines: { dialMs: 2000 },
  });
  const listener = await serveHttpConnect(pool, { listen: 0 });
  t.teardown(() => Promise.all([listener.close(), pool.close()]));
  t.equal(
    String(await ask(listener, connectRequest(web.address))),
    `HTTP/1.1 503 no tunnel is up for ${web.address}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n`,
  );
});
