// Holds on every server: CI runs it on each flavour.
import { getEventListeners } from 'node:events';
import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { needs } from '../../fixtures/needs.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startSynDropper } from '../../fixtures/stalls.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { rejection, until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

t.test('reaches a target by each form of address', needs.ipv6, async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const echo6 = await own(t, startEcho({ host: '::1' }));
  const forms = [
    echo.address,
    { host: echo.host, port: echo.port },
    `localhost:${echo.port}`,
    echo6.address,
    { host: '::1', port: echo6.port },
  ];
  for (const to of forms) t.equal(await roundTrip(await tunnel.dial(to)), 'hello', JSON.stringify(to));
});

t.test('tells who the host is and how long each phase took', async (t) => {
  const { info } = await tunnelTo(t, sshd);
  t.match(info.serverVersion, sshd.flavour === 'dropbear' ? /dropbear/ : /OpenSSH/);
  t.equal(info.fingerprint, sshd.hostKeys[0].fingerprint);
  for (const phase of ['connect', 'version', 'handshake', 'auth']) t.ok(info.phasesMs[phase] >= 0, phase);
});

t.test('ping gives the round trip, also for many at once', async (t) => {
  const relay = await own(t, startRelay(sshd, { delayMs: 30 }));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  t.ok((await tunnel.ping()) >= 59);
  const times = await Promise.all(Array.from({ length: 10 }, () => tunnel.ping()));
  t.ok(times.every((ms) => ms > 0));
});

t.test('keeps 100 parallel sockets apart', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const texts = Array.from({ length: 100 }, (_, i) => `${i},`.repeat(500));
  t.strictSame(
    await Promise.all(texts.map(async (text) => roundTrip(await tunnel.dial(echo.address), text))),
    texts,
  );
});

t.test("a target's refusal is named, and the tunnel lives on", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const port = await freePort();
  const refusal = {
    reason: 'target-unreachable',
    code: 'ECONNREFUSED',
    phase: 'channel',
    retryable: true,
    host: sshd.address,
  };
  await fails(t, tunnel.dial(`127.0.0.1:${port}`), refusal, new RegExp(`127.0.0.1:${port}`));
  t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
});

t.test("the host's policy is told from a refusal", async (t) => {
  const strict = await own(
    t,
    startSshd(sshd.flavour === 'dropbear' ? { args: ['-j'] } : { config: ['AllowTcpForwarding no'] }),
  );
  const tunnel = await tunnelTo(t, strict);
  await fails(t, tunnel.dial(echo.address), { reason: 'target-prohibited', code: 'EPERM', retryable: false });
});

t.test('an unanswered open times out, and its channel is closed when it comes', async (t) => {
  const tunnel = await tunnelTo(t, sshd, { deadlines: { dialMs: 300 } });
  const slow = await own(t, startSynDropper());
  const timeout = { reason: 'timeout', code: 'ETIMEDOUT', phase: 'channel', retryable: true };
  await Promise.all([
    fails(t, tunnel.dial(slow.address), timeout),
    fails(t, tunnel.dial(slow.address, { timeoutMs: 200 }), timeout),
  ]);
  slow.accept();
  await until(() => slow.seen.closed === 2);
  t.equal(await roundTrip(await tunnel.dial(echo.address, { timeoutMs: NEVER_MS })), 'hello');
});

t.test("an aborted dial rejects with the signal's reason, and its late channel is closed", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const slow = await own(t, startSynDropper());
  const reason = { any: 'value' };
  t.equal(await rejection(tunnel.dial(echo.address, { signal: AbortSignal.abort(reason) })), reason);
  const controller = new AbortController();
  const dial = rejection(tunnel.dial(slow.address, { signal: controller.signal }));
  await until(() => slow.connecting());
  controller.abort(reason);
  t.equal(await dial, reason);
  slow.accept();
  await until(() => slow.seen.closed === 1);
});

t.test("a dial's signal has no hold on the open socket", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const controller = new AbortController();
  const socket = await tunnel.dial(echo.address, { signal: controller.signal });
  t.equal(getEventListeners(controller.signal, 'abort').length, 0);
  controller.abort();
  t.equal(await roundTrip(socket), 'hello');
});

t.test('a pool dials, and dials again after a restart of the server', async (t) => {
  const server = await own(t, startSshd());
  const pool = poolOf(t, server);
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  await server.restart();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});
