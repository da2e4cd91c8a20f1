// The agents and the connector over dialers that are not ours. Every dial goes to the test's own server, or nowhere.
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { httpAgent, httpProbe, httpsAgent, undiciConnector } from 'tunnelpool/http';
import { Agent, request } from 'undici';
import { makeCertificates } from '../fixtures/certificates.js';
import { heldDialer, plainDialer } from '../fixtures/dialers.js';
import { readText, startTarget } from '../fixtures/targets.js';
import { record, until } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const { ca, issue } = makeCertificates();
const { key, cert } = issue('api.test', '::1');
const [web, secureWeb] = [await startWeb(), await startWeb({ key, cert })];
t.teardown(() => Promise.all([web.close(), secureWeb.close()]));

const clients = {
  'node:http': async (dialer, url, tls) => {
    const [client, makeAgent] = url.startsWith('https') ? [https, httpsAgent] : [http, httpAgent];
    const [response] = await once(
      client.get(url, { agent: makeAgent(dialer, { ...tls, keepAlive: false }) }),
      'response',
    );
    return readText(response);
  },
  undici: async (dialer, url, tls) => {
    const dispatcher = new Agent({ connect: undiciConnector(dialer, tls) });
    return (await request(url, { dispatcher, reset: true })).body.text();
  },
};

for (const [name, get] of Object.entries(clients)) {
  t.test(`${name} leaves the name to the dialer, with the port of the scheme`, async (t) => {
    const [plain, secure] = [plainDialer(web), plainDialer(secureWeb)];
    t.equal(await get(plain, 'http://api.test/'), 'hello');
    t.equal(await get(secure, 'https://[::1]/', { ca }), 'hello');
    t.same(
      [...plain.asked, ...secure.asked],
      [
        { host: 'api.test', port: 80 },
        { host: '::1', port: 443 },
      ],
    );
  });

  t.test(`${name} checks the target's own name and authority`, async (t) => {
    const dialer = plainDialer(secureWeb);
    const handshakes = record(secureWeb.server, 'secureConnection');
    t.equal(await get(dialer, 'https://api.test/', { ca }), 'hello');
    t.equal(handshakes[0].servername, 'api.test');
    for (const host of ['other.test', 'localhost', '127.0.0.1']) {
      await t.rejects(get(dialer, `https://${host}/`, { ca }), { code: 'ERR_TLS_CERT_ALTNAME_INVALID' });
    }
    await t.rejects(get(dialer, 'https://api.test/'), { code: 'UNABLE_TO_VERIFY_LEAF_SIGNATURE' });
    t.equal(await get(dialer, 'https://127.0.0.1/', { ca, servername: 'api.test' }), 'hello');
    await until(() => secureWeb.sockets.size === 0, 'the refused connections to close');
  });

  t.test(`${name} reports bad TLS options, and leaves nothing open`, async (t) => {
    const dialer = heldDialer();
    await t.rejects(get(dialer, 'https://api.test/', { key: 'not a key', cert }), { code: /^ERR_OSSL/ });
    t.ok(dialer.dials.every(({ options }) => options.signal.aborted));
  });
}

for (const [scheme, client, makeAgent] of [
  ['http', http, httpAgent],
  ['https', https, httpsAgent],
]) {
  t.test(`an ${scheme} request times out and aborts while it dials`, async (t) => {
    const dialer = heldDialer();
    const stop = new AbortController();
    const waiting = client.get(`${scheme}://api.test/`, {
      agent: makeAgent(dialer),
      timeout: 20,
      signal: stop.signal,
    });
    // The timer of a socket does not keep a process alive.
    await Promise.all([once(waiting, 'timeout'), until(() => dialer.dials[0])]);
    stop.abort();
    await t.rejects(once(waiting, 'response'), { name: 'AbortError' });
    t.ok(dialer.dials[0].options.signal.aborted, 'the dial is cancelled');
    const late = new PassThrough();
    dialer.dials[0].open(late);
    await t.resolves(once(late, 'close'), 'a socket that opens late is closed');
  });
}

t.test('httpsAgent resumes TLS sessions', async (t) => {
  const agent = httpsAgent(plainDialer(secureWeb), { ca, keepAlive: false });
  const reused = [];
  for (let count = 0; count < 2; count++) {
    const [response] = await once(https.get('https://api.test/', { agent }), 'response');
    reused.push(response.socket.isSessionReused());
    await readText(response);
  }
  t.same(reused, [false, true]);
});

t.test('a TLS handshake that is never answered ends after 10 s', async (t) => {
  const mute = await startTarget((socket) => socket.resume().on('end', () => socket.end()));
  t.teardown(() => mute.close());
  const timeout = { reason: 'timeout', message: 'api.test:443 did not finish the TLS handshake within 10 s' };
  await Promise.all(
    Object.values(clients).map((get) => t.rejects(get(plainDialer(mute), 'https://api.test/'), timeout)),
  );
  await until(() => mute.sockets.size === 0);
});

t.test('bad arguments throw at once', async (t) => {
  for (const make of [httpAgent, httpsAgent, undiciConnector]) {
    t.throws(() => make({ keepAlive: true }), { reason: 'config', message: /^dialer must be/ });
    t.throws(() => make(heldDialer(), 'tls'), { reason: 'config', message: /must be an object/ });
  }
  for (const url of ['/healthz', 'localhost:80', 'ftp://localhost/', 80]) {
    t.throws(() => httpProbe(url), { reason: 'config', message: /url/ });
  }
});

t.test('a timeout beyond the range of a timer does not fire at once', async (t) => {
  const agent = httpAgent(plainDialer(web), { timeout: 2 ** 32, keepAlive: false });
  const outgoing = http.get('http://api.test/', { agent }).on('timeout', () => t.fail('it timed out'));
  const [response] = await once(outgoing, 'response');
  await readText(response);
  t.equal(response.statusCode, 200);
});
