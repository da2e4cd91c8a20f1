// What each proxy says to each kind of request. No dial here leaves its dialer.
import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { makeCertificates } from '../fixtures/certificates.js';
import { failingDialer, heldDialer, plainDialer } from '../fixtures/dialers.js';
import { ask, clientOf, connectRequest, socksRequest } from '../fixtures/proxy-clients.js';
import { readText, startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const echo = await startEcho();
t.teardown(() => echo.close());

async function start(t, dialer, options = {}) {
  const [socks, http] = [
    await serveSocks5(dialer, { listen: 0, ...options }),
    await serveHttpConnect(dialer, { listen: 0, ...options }),
  ];
  t.teardown(() => Promise.all([socks.close({ drainMs: 0 }), http.close({ drainMs: 0 })]));
  return { socks, http };
}

const statusLine = (reply) => String(reply).split('\r\n')[0];
const socksReply = (code) => Buffer.of(5, 0, 5, code, 0, 1, 0, 0, 0, 0, 0, 0);

t.test('each failure of a dial has its status, phrase and SOCKS code, and none shows its text', async (t) => {
  const cases = [
    [new TunnelError('target-prohibited', 'a secret'), '403 not allowed to connect to', 2],
    [new TunnelError('target-unreachable', 'a secret'), '502 could not connect to', 5],
    [new TunnelError('lost', 'a secret'), '502 the tunnel failed on the way to', 1],
    [new TunnelError('auth', 'a secret'), '502 the tunnel failed on the way to', 1],
    [new TunnelError('config', 'a secret'), '502 not set up to connect to', 1],
    [new TunnelError('no-host', 'a secret'), '503 no tunnel is up for', 4],
    [new TunnelError('overloaded', 'a secret'), '503 too busy to connect to', 1],
    [new TunnelError('closed', 'a secret'), '503 shutting down, and not connecting to', 1],
    [new TunnelError('timeout', 'a secret'), '504 timed out connecting to', 6],
    [Object.assign(new Error('a secret'), { code: 'ENETUNREACH' }), '502 could not connect to', 3],
    ['a secret', '502 could not connect to', 5],
  ];
  for (const [error, status, code] of cases) {
    const { socks, http } = await start(t, failingDialer(error));
    t.equal(
      String(await ask(http, connectRequest('localhost:80'))),
      `HTTP/1.1 ${status} localhost:80\r\nContent-Length: 0\r\nConnection: close\r\n\r\n`,
    );
    t.same(await ask(socks, socksRequest('localhost', 80)), socksReply(code));
  }
});

t.test('a dialer that throws is answered too, and only onError hears what it threw', async (t) => {
  const [thrown, heard] = [new Error('a secret'), []];
  const dialer = {
    dial() {
      throw thrown;
    },
  };
  const { http } = await start(t, dialer, { onError: (error) => heard.push(error.cause) });
  t.equal(
    statusLine(await ask(http, connectRequest('bücher:80'))),
    'HTTP/1.1 502 could not connect to b?cher:80',
  );
  t.strictSame(heard, [thrown]);
});

t.test('CONNECT goes by the request line, and the 200 comes with nothing else', async (t) => {
  const dialer = plainDialer(echo);
  const { http } = await start(t, dialer);
  const reply = await ask(http, connectRequest('[::1]:10250', 'Host: 127.0.0.1'));
  t.equal(String(reply), 'HTTP/1.1 200 Connection established\r\n\r\n');
  t.same(dialer.asked, [{ host: '::1', port: 10250 }]);
});

t.test('a bad HTTP request gets a 400 with the cause, and no dial', async (t) => {
  const dialer = plainDialer(echo);
  const { http } = await start(t, dialer);
  const cases = [
    ['GET http://localhost/ HTTP/1.1\r\n\r\n', /serves only HTTP CONNECT/],
    [Buffer.of(5, 1, 0), /serves only HTTP CONNECT/],
    ['CONNECT localhost:80 HTTP/2\r\n\r\n', /request line/],
    [connectRequest('localhost'), /has no port/],
    [connectRequest('localhost:0'), /port from 1 to 65535/],
    [connectRequest('/a.sock'), /is a path/],
    [connectRequest('me:secret@localhost:80'), /holds a user\. Send that in Proxy-Authorization$/],
    [connectRequest('a\x1b[2J:80'), /"a\\x1b\[2J" is not a host name/],
    [connectRequest('localhost:80', 'no colon'), /header is malformed/],
    [connectRequest('localhost:80', `Long: ${'a'.repeat(1 << 20)}`), /longer than 16384 bytes/],
  ];
  for (const [request, cause] of cases) {
    const line = statusLine(await ask(http, request, { end: false }));
    t.match(line, /^HTTP\/1\.1 400 /);
    t.match(line, cause);
  }
  t.match(statusLine(await ask(http, 'CONNECT localhost:80 HTT')), /400 the client hung up/);
  t.same(dialer.asked, []);
});

t.test('a bad SOCKS request gets its code, and no dial', async (t) => {
  const dialer = plainDialer(echo);
  const { socks } = await start(t, dialer);
  const cases = {
    SOCKS4: [Buffer.of(4, 1, 0, 80, 127, 0, 0, 1, 0), Buffer.of(5, 0xff)],
    'only GSSAPI': [Buffer.of(5, 1, 1), Buffer.of(5, 0xff)],
    BIND: [Buffer.of(5, 1, 0, 5, 2, 0, 1, 127, 0, 0, 1, 0, 80), socksReply(7)],
    'UDP ASSOCIATE': [Buffer.of(5, 1, 0, 5, 3, 0, 1, 127, 0, 0, 1, 0, 80), socksReply(7)],
    'an unknown address type': [Buffer.of(5, 1, 0, 5, 1, 0, 9), socksReply(8)],
    'a path for a name': [socksRequest('/a.sock', 80), socksReply(1)],
    'an empty name': [socksRequest('', 80), socksReply(1)],
    'port 0': [socksRequest('localhost', 0), socksReply(1)],
  };
  for (const [name, [request, reply]] of Object.entries(cases)) {
    t.same(await ask(socks, request, { end: false }), reply, name);
  }
  t.same(dialer.asked, []);
});

t.test('a request that follows a wrong or missing login is never dialled', async (t) => {
  const dialer = plainDialer(echo);
  const { socks, http } = await start(t, dialer, { credentials: { username: 'ab', password: 'c' } });
  const request = socksRequest('localhost', 80);
  t.same(await ask(socks, request), Buffer.of(5, 0xff));
  const shifted = Buffer.of(5, 1, 2, 1, 1, 97, 2, 98, 99, ...request.subarray(3));
  t.same(await ask(socks, shifted), Buffer.of(5, 2, 1, 1), 'user "a" with password "bc"');
  t.match(
    String(await ask(http, connectRequest('localhost:80'))),
    /^HTTP\/1\.1 407 .*needs a user.*\r\nProxy-Authenticate: Basic /,
  );
  const wrong = connectRequest('localhost:80', `Proxy-Authorization: Basic ${btoa('ab:d')}`);
  t.equal(statusLine(await ask(http, wrong)), 'HTTP/1.1 407 wrong user or password');
  t.same(dialer.asked, []);
});

t.test('allow sees one spelling of a target, and only true lets it through', async (t) => {
  const warnings = t.capture(process, 'emitWarning');
  const seen = [];
  const verdicts = [() => true, () => false, () => 'yes', async () => true, () => JSON.parse('{')];
  const allow = (to) => (seen.push(to.host), verdicts[to.port - 1]());
  const { socks, http } = await start(t, plainDialer(echo), { allow });
  t.match(statusLine(await ask(http, connectRequest('LocalHost.:1'))), / 200 /);
  t.same(await ask(socks, socksRequest('0:0::1', 1)), socksReply(0));
  t.same(seen, ['localhost', '::1']);
  for (const port of [2, 3, 4, 5]) {
    const line = statusLine(await ask(http, connectRequest(`localhost:${port}`)));
    t.equal(line, `HTTP/1.1 403 not allowed to connect to localhost:${port}`);
    t.same(await ask(socks, socksRequest('localhost', port)), socksReply(2));
  }
  t.match(warnings(), [{ args: [/^allow threw/] }, { args: [/^allow threw/] }]);
});

t.test('a client that leaves cancels its dial, and a socket that opens late is closed', async (t) => {
  const dialer = heldDialer();
  const { http } = await start(t, dialer);
  const client = clientOf(http);
  client.write(connectRequest('localhost:80'));
  const dial = await until(() => dialer.dials[0]);
  client.resetAndDestroy();
  await once(dial.options.signal, 'abort');
  const late = new PassThrough();
  dial.open(late);
  await t.resolves(once(late, 'close'));
});

t.test('a cut right behind some bytes reaches a Node client as a reset', async (t) => {
  const dialer = heldDialer();
  const { http } = await start(t, dialer);
  const client = clientOf(http);
  client.write(connectRequest('localhost:80'));
  const target = new PassThrough();
  (await until(() => dialer.dials[0])).open(target);
  await once(client, 'data');
  const reading = t.rejects(readText(client), { code: 'ECONNRESET' });
  // The proxy allows a reader 10 ms, which a busy machine can spend between the bytes and the cut.
  const now = performance.now();
  const clock = t.capture(performance, 'now', () => now);
  target.once('data', () => target.destroy(new Error('cut'))).write('part');
  await nextTurn();
  clock.restore();
  await reading;
});

t.test('a request that still waits at the end of a drain is answered', async (t) => {
  const dialer = heldDialer();
  const { http } = await start(t, dialer);
  const reply = ask(http, connectRequest('localhost:80'), { end: false });
  await until(() => dialer.dials[0]);
  await http.close({ drainMs: 10 });
  t.equal(statusLine(await reply), 'HTTP/1.1 503 shutting down, and not connecting to localhost:80');
});

t.test('a dripped greeting is cut off after 10 s, and an open stream is not', async (t) => {
  const { socks, http } = await start(t, plainDialer(echo));
  const { key, cert } = makeCertificates().issue('localhost');
  const secure = await serveHttpConnect(plainDialer(echo), { listen: 0, tls: { key, cert } });
  t.teardown(() => secure.close());
  const open = clientOf(http);
  open.write(connectRequest('localhost:80'));

  const drip = async (listener, start) => {
    const client = clientOf(listener).on('error', () => {});
    const chunks = [];
    client.on('data', (chunk) => chunks.push(chunk)).write(start);
    const timer = setInterval(() => client.write('a'), 400);
    // It never hangs up, so the proxy must.
    await new Promise((resolve) => client.on('close', resolve));
    clearInterval(timer);
    return Buffer.concat(chunks);
  };
  const replies = await Promise.all([
    drip(http, 'CONNECT '),
    drip(socks, Buffer.of(5, 1, 0, 5, 1, 0, 3, 255)),
    drip(secure, Buffer.of(22, 3, 1, 2, 0)),
  ]);
  t.equal(statusLine(replies[0]), 'HTTP/1.1 400 no whole request within 10 s');
  t.same(replies.slice(1), [socksReply(1), Buffer.alloc(0)]);
  t.match(await readText(open.end('still here')), /still here$/);
});
