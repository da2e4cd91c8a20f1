import { once, getEventListeners } from 'node:events';
import net from 'node:net';
import { setImmediate as nextTurn } from 'node:timers/promises';
import t from 'tap';
import { connect, pinnedHostKeys, insecureAcceptAnyHostKey } from 'tunnelpool';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { needs } from '../fixtures/needs.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { startTarget } from '../fixtures/targets.js';
import { rejection } from '../fixtures/waits.js';

const sshd = await own(t, startSshd({ password: 'right horse' }));

t.test('takes the host as a string or an object, whose fields win', async (t) => {
  const { username, ...rest } = sshd.options;
  const hosts = [`${username}@${sshd.address}`, { host: sshd.host, port: sshd.port, username }];
  for (const host of hosts) {
    const tunnel = await own(t, connect(host, { ...rest, username: 'nobody-here', port: 1 }));
    t.equal((await tunnel.exec('echo in')).stdout, 'in\n');
  }
});

t.test('logs in as the OS user by default, and by password', async (t) => {
  const tunnel = await own(
    t,
    connect(sshd.address, { hostKeys: sshd.options.hostKeys, auth: { password: 'right horse' } }),
  );
  t.equal((await tunnel.exec('echo in')).stdout, 'in\n');
});

t.test('reaches a host at an IPv6 address', needs.ipv6, async (t) => {
  const server = await own(t, startSshd({ host: '::1' }));
  t.ok((await (await tunnelTo(t, server)).ping()) >= 0);
});

t.test('resolves through lookup, and tries the next address when one refuses', async (t) => {
  const addresses = [
    { address: '::1', family: 6 },
    { address: sshd.host, family: 4 },
  ];
  const lookup = (_name, _options, callback) => callback(null, addresses);
  const { info } = await tunnelTo(t, sshd, { address: `node.test:${sshd.port}`, lookup });
  t.ok(info.phasesMs.resolve >= 0);
});

t.test("a failed lookup and a refused connect keep the system's code", async (t) => {
  const cause = Object.assign(new Error('no such name'), { code: 'ENOTFOUND' });
  const lookup = (_name, _options, callback) => callback(cause);
  await fails(
    t,
    connect('node.test', { ...sshd.options, lookup }),
    { reason: 'unreachable', code: 'ENOTFOUND', phase: 'resolve' },
    /node\.test/,
  );
  const host = `127.0.0.1:${await freePort()}`;
  await fails(t, connect(host, sshd.options), {
    reason: 'unreachable',
    code: 'ECONNREFUSED',
    phase: 'connect',
    host,
    retryable: true,
  });
});

t.test('a refused login lists what was tried and what the host takes', async (t) => {
  const attempt = connect(sshd.address, { ...sshd.options, auth: { privateKey: makeKey().privateKey } });
  const error = await fails(
    t,
    attempt,
    { reason: 'auth', code: 'EACCES', phase: 'auth', retryable: false },
    /ed25519/i,
  );
  t.match(error.message, /password/);
});

t.test("no common algorithm lists both sides'", async (t) => {
  const server = await own(t, startSshd({ config: ['Ciphers aes256-ctr'] }));
  const attempt = connect(server.address, { ...server.options, algorithms: { cipher: ['aes128-ctr'] } });
  const error = await fails(
    t,
    attempt,
    { reason: 'protocol', code: 'EPROTO', phase: 'handshake' },
    /aes128-ctr/,
  );
  t.match(error.message, /trust aes256-ctr, add it to algorithms.cipher, or to ssh's Ciphers/);
});

t.test('a host is verified unless the caller opts out by name, and gets no login before', async (t) => {
  const server = await own(t, startSshd());
  const login = { username: server.username, auth: server.options.auth };
  const refused = { code: 'EACCES', retryable: false };
  const unknown = await fails(t, connect(server.address, login), { ...refused, reason: 'host-key-unknown' });
  t.match(unknown.message, server.hostKeys[0].fingerprint);
  const otherPin = { ...login, hostKeys: pinnedHostKeys([makeKey().publicKey]) };
  await fails(t, connect(server.address, otherPin), { ...refused, reason: 'host-key-changed' });
  t.notMatch(server.log(), /publickey|Accepted/);
  const tunnel = await own(t, connect(server.address, { ...login, hostKeys: insecureAcceptAnyHostKey() }));
  t.equal(tunnel.info.fingerprint, server.hostKeys[0].fingerprint);
});

t.test('lines before the version line, and a version line in pieces, are fine', async (t) => {
  const front = await own(
    t,
    startTarget(async (client) => {
      const server = net.connect(sshd.port, sshd.host).on('error', () => client.destroy());
      client.on('close', () => server.destroy()).write('Welcome.\r\nAuthorised use only.\r\n');
      await once(server, 'readable');
      for (const piece of [2, 3, 5]) {
        await new Promise((written) => client.write(server.read(piece), written));
        // The reader is in this process, and a whole turn of the event loop lies between these two.
        await nextTurn();
        await nextTurn();
      }
      client.pipe(server).pipe(client);
    }),
  );
  t.match((await tunnelTo(t, sshd, { address: front.address })).info.serverVersion, /OpenSSH/);
});

t.test('the signal of connect has no hold on the open tunnel', async (t) => {
  const controller = new AbortController();
  const tunnel = await tunnelTo(t, sshd, { signal: controller.signal });
  t.equal(getEventListeners(controller.signal, 'abort').length, 0);
  controller.abort('enough');
  t.ok((await tunnel.ping()) >= 0);
  t.equal(await rejection(connect(sshd.address, { ...sshd.options, signal: controller.signal })), 'enough');
});

t.test('a lost tunnel stays lost, and says why to every later call', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  relay.reset();
  isError(t, await tunnel.closed, { reason: 'lost' });
  const calls = [
    () => tunnel.dial(sshd.address),
    () => tunnel.ping(),
    () => tunnel.exec('true'),
    () => tunnel.listen('127.0.0.1:0', () => {}),
  ];
  for (const call of calls) await fails(t, call(), { reason: 'lost' });
  t.equal(relay.connections.length, 1);
});

t.test('a lookup that rejects fails the attempt, and a password in a target is not shown', async (t) => {
  const lookup = async () => Promise.reject(new Error('no DNS today'));
  const failed = { reason: 'unreachable', phase: 'resolve', cause: { message: 'no DNS today' } };
  await t.rejects(connect('node.test', { ...sshd.options, lookup }), failed);
  const tunnel = await tunnelTo(t, sshd);
  t.notMatch((await rejection(tunnel.dial('app:hunter2@db:5432'))).message, /hunter2/);
});
