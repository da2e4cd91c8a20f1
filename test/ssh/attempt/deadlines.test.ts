import t from 'tap';
import { connect } from 'tunnelpool';
import { freePort } from '../../fixtures/listen.js';
import { logIn } from '../../fixtures/logins.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, NEVER_MS, own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall, startSynDropper } from '../../fixtures/stalls.js';
import { startEcho } from '../../fixtures/targets.js';
import { nextEvent, rejection, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const patient = {
  resolveMs: NEVER_MS,
  connectMs: NEVER_MS,
  versionMs: NEVER_MS,
  handshakeMs: NEVER_MS,
  authMs: NEVER_MS,
  dialMs: NEVER_MS,
};

/** Only the deadline of `phase` is short, so no other can have ended the wait. */
async function timesOut(t, address, phase, { ms = 300, ...options } = {}) {
  const startedAt = performance.now();
  const attempt = connect(address, {
    ...sshd.options,
    deadlines: { ...patient, [`${phase}Ms`]: ms },
    ...options,
  });
  const error = await fails(t, attempt, {
    reason: 'timeout',
    code: 'ETIMEDOUT',
    phase,
    host: address,
    retryable: true,
  });
  t.match(error.message, address);
  t.ok(performance.now() - startedAt >= ms - 10, 'not before the deadline');
}

t.test('a lookup that never answers times out, and a late answer connects to nothing', async (t) => {
  const peer = await own(t, startStall('silence'));
  let answer;
  const lookup = (_name, { all }, callback) => {
    answer = () => (all ? callback(null, [{ address: peer.host, family: 4 }]) : callback(null, peer.host, 4));
  };
  await timesOut(t, `node.test:${peer.port}`, 'resolve', { lookup });
  answer();
  // A connect that had begun would arrive before a whole login ends.
  await logIn(sshd);
  t.equal(peer.accepted, 0);
});

t.test('a dropped SYN times out, and the connect is given up', async (t) => {
  const peer = await own(t, startSynDropper());
  const timedOut = timesOut(t, peer.address, 'connect', { ms: 600 });
  await until(() => peer.connecting() === 1);
  await timedOut;
  await until(() => peer.connecting() === 0, 'the connect to be given up', 3000);
});

for (const [kind, phase] of [
  ['silence', 'version'],
  ['dripped-version', 'version'],
  ['endless-banner', 'version'],
  ['silent-kex', 'handshake'],
]) {
  t.test(`${kind} times out in ${phase}, and the peer sees the close`, async (t) => {
    const peer = await own(t, startStall(kind));
    await timesOut(t, peer.address, phase);
    await until(() => peer.accepted === 1 && peer.sockets.size === 0);
  });
}

for (const phase of ['version', 'handshake', 'auth']) {
  t.test(`a real server that goes silent in ${phase} times out there, and sees the close`, async (t) => {
    const relay = await own(t, startRelay(sshd, { stallAt: phase }));
    await timesOut(t, relay.address, phase);
    await within(relay.connections[0].clientClosed, 'the close');
  });

  t.test(`an abort in ${phase} rejects with its reason, and closes the connection`, async (t) => {
    const relay = await own(t, startRelay(sshd, { stallAt: phase }));
    const controller = new AbortController();
    const attempt = rejection(
      connect(relay.address, { ...sshd.options, deadlines: patient, signal: controller.signal }),
    );
    await nextEvent(relay, 'stall');
    controller.abort('enough');
    t.equal(await attempt, 'enough');
    await within(relay.connections[0].clientClosed, 'the close');
  });

  t.test(`a hang-up in ${phase} is reported at once`, async (t) => {
    const relay = await own(t, startRelay(sshd, { stallAt: phase }));
    relay.on('stall', (connection) => connection.hangUp());
    await fails(t, connect(relay.address, { ...sshd.options, deadlines: patient }), {
      reason: 'unreachable',
      retryable: true,
    });
  });
}

t.test('a key exchange that drips cannot stretch its deadline', async (t) => {
  const relay = await own(t, startRelay(sshd, { bytesPerSecond: 100 }));
  await timesOut(t, relay.address, 'handshake');
});

t.test('an auth function that never answers times out, and is told so', async (t) => {
  const signals = [];
  await timesOut(t, sshd.address, 'auth', { auth: ({ signal }) => new Promise(() => signals.push(signal)) });
  t.equal(signals[0].aborted, true);
});

t.test('a frozen server cannot hold a ping, a listen or an exec', async (t) => {
  const server = await own(t, startSshd());
  const tunnel = await tunnelTo(t, server, {
    deadlines: { dialMs: 300 },
    keepalive: { intervalMs: NEVER_MS, timeoutMs: 1500 },
  });
  server.freeze();
  await Promise.all([
    fails(t, tunnel.ping(), { retryable: true }),
    fails(
      t,
      tunnel.listen('127.0.0.1:0', () => {}),
      { reason: 'timeout' },
    ),
    fails(t, tunnel.exec('true'), { reason: 'timeout', retryable: true }),
  ]);
});

t.test('a listen that is granted late is given back', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address, deadlines: { dialMs: 300 } });
  const port = await freePort();
  relay.forget();
  await fails(
    t,
    tunnel.listen(`127.0.0.1:${port}`, () => t.fail('a socket for a failed listen')),
    { reason: 'timeout' },
  );
  relay.resume();
  await tunnel.ping();
  await tunnel.ping();
  await t.resolves(own(t, startEcho({ port })), 'the port is free');
});
