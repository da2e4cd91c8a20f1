// What a listener checks before it starts. No dial here leaves its dialer.
import { once } from 'node:events';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { forwardLocal, forwardRemote, serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { makeCertificates } from '../fixtures/certificates.js';
import { failingDialer } from '../fixtures/dialers.js';
import { needs } from '../fixtures/needs.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { ask, connectRequest, portOf } from '../fixtures/proxy-clients.js';

const dialer = failingDialer(new Error('goes nowhere'));
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost');
const credentials = { username: 'me', password: 'secret' };
const config = (message) => ({ name: 'TunnelError', reason: 'config', message });

t.test('a proxy off loopback refuses to start while anyone could use it', async (t) => {
  const open = config(/would let anyone.*credentials.*insecureOpenProxy/);
  for (const listen of ['0.0.0.0:0', '[::]:0', '[::ffff:0.0.0.0]:0']) {
    await t.rejects(serveSocks5(dialer, { listen }), open);
    await t.rejects(serveHttpConnect(dialer, { listen, allow: () => true, insecureOpenProxy: false }), open);
  }
  for (const more of [
    {},
    { ca },
    { requestCert: true },
    { ca, requestCert: true, rejectUnauthorized: false },
  ]) {
    await t.rejects(serveHttpConnect(dialer, { listen: '0.0.0.0:0', tls: { key, cert, ...more } }), open);
  }
});

t.test('it starts on any loopback address, and off it with a login or by name', needs.ipv6, async (t) => {
  const cases = [
    [serveSocks5, { listen: 'localhost:0' }],
    [serveSocks5, { listen: '127.0.0.2:0' }],
    [serveSocks5, { listen: '[::1]:0' }],
    [serveSocks5, { listen: '0.0.0.0:0', credentials }],
    [serveSocks5, { listen: '0.0.0.0:0', insecureOpenProxy: true }],
    [serveHttpConnect, { listen: '0.0.0.0:0', tls: { key, cert, ca, requestCert: true } }],
  ];
  for (const [serve, options] of cases) {
    const listener = await serve(dialer, options);
    t.ok(portOf(listener) > 0, options.listen);
    await listener.close();
  }
});

t.test('a bad option is a rejection that names it', async (t) => {
  const cases = [
    [() => forwardLocal({}, { listen: 0, to: 'localhost:1' }), /^dialer must be/],
    [() => forwardLocal(dialer), /^listen must be/],
    [() => forwardLocal(dialer, { listen: 0, to: 'localhost' }), /^to "localhost" has no port/],
    [() => forwardLocal(dialer, { listen: 70000, to: 'localhost:1' }), /^listen must be a whole number/],
    [() => forwardRemote(dialer, { listen: 0, to: 'localhost:1' }), /pool\.host\(name\)/],
    [() => serveSocks5(dialer, { listen: 0, credential: credentials }), /unknown option "credential"/],
    [() => serveSocks5(dialer, { listen: 0, tls: { key, cert } }), /unknown option "tls"/],
    [
      () => serveSocks5(dialer, { listen: 0, credentials: { username: 'me' } }),
      /^credentials\.password must/,
    ],
    [
      () => serveSocks5(dialer, { listen: 0, credentials: { username: 'me', password: 'é'.repeat(128) } }),
      /255 bytes/,
    ],
    [() => serveSocks5(dialer, { listen: 0, insecureOpenProxy: 'false' }), /^insecureOpenProxy must be/],
    [() => serveSocks5(dialer, { listen: join(tempDir(), 'a'.repeat(120)) }), /^listen is longer than/],
    [() => serveSocks5(dialer, { listen: join(tempDir(), 'no/such.sock') }), /directory is missing/],
    [() => serveHttpConnect(dialer, { listen: 0, credentials: { username: 'a:b', password: 'c' } }), /colon/],
    [() => serveHttpConnect(dialer, { listen: 0, tls: { cert } }), /^tls needs key and cert/],
    [() => serveHttpConnect(dialer, { listen: 0, tls: { cert, key: 'not a key' } }), /^tls cannot be used/],
  ];
  for (const [start, message] of cases) await t.rejects(start(), config(message), String(message));
});

t.test('a TCP probe of a TLS listener is closed at once', async (t) => {
  const tls = { key, cert, handshakeTimeout: 3_600_000 };
  const listener = await serveHttpConnect(dialer, { listen: 0, tls });
  t.equal(String(await ask(listener, '')), '');
  await listener.close({ drainMs: 3_600_000 });
});

t.test('a busy port is named', async (t) => {
  const first = await serveSocks5(dialer, { listen: 0 });
  t.teardown(() => first.close());
  await t.rejects(forwardLocal(dialer, { listen: portOf(first), to: 'localhost:1' }), {
    code: 'EADDRINUSE',
    message: `cannot listen on 127.0.0.1:${portOf(first)}: the address is already in use`,
  });
});

t.test('a unix socket that a killed process left is replaced, but no live one and no file', async (t) => {
  const [path, file] = [join(tempDir(), 'proxy.sock'), join(tempDir(), 'file')];
  const script = 'net.createServer().listen(process.argv[1], () => console.log())';
  const child = spawnOwned(process.execPath, ['-e', script, path]);
  await once(child.stdout, 'data');
  await t.rejects(serveHttpConnect(dialer, { listen: path }), { code: 'EADDRINUSE' });
  await killTree(child);

  const listener = await serveHttpConnect(dialer, { listen: path });
  t.match(String(await ask(listener, connectRequest('localhost:1'))), /502 could not connect/);
  await listener.close();
  t.notOk(existsSync(path), 'close removes it');

  writeFileSync(file, 'mine');
  await t.rejects(serveHttpConnect(dialer, { listen: file }), { code: 'EADDRINUSE' });
  t.equal(readFileSync(file, 'utf8'), 'mine');
});
