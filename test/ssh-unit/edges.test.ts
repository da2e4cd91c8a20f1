// Behaviour at the seams between a tunnel's parts, seen from outside.
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect, createPool, createSocket } from 'tunnelpool';
import { Liveness } from '../../dist/ssh/liveness.js';
import { ReceiveBuffer } from '../../dist/ssh/flow/receive-buffer.js';
import { makeKey } from '../fixtures/keys.js';
import { startRelay } from '../fixtures/relay.js';
import { startSshd } from '../fixtures/sshd.js';
import { roundTrip, startEcho, startTarget } from '../fixtures/targets.js';
import { nextEvent, rejection, until } from '../fixtures/waits.js';

const sshd = await startSshd();
const echo = await startEcho();
t.teardown(() => Promise.all([sshd.close(), echo.close()]));

async function closing(t, started) {
  const thing = await started;
  t.teardown(() => thing.close({ drainMs: 0 }));
  return thing;
}

t.test('pings that wait in one queue do not raise the round trip that hedging goes by', async (t) => {
  let now = 0;
  t.capture(performance, 'now', () => now);
  const replies = [];
  const keepalive = { intervalMs: 1e6, timeoutMs: 1e6 };
  const liveness = new Liveness({ ping: (reply) => replies.push(reply) }, { keepalive, firstGuessMs: 10 });
  t.teardown(() => liveness.stop());
  const answerAfter = (ms) => ((now += ms), replies.splice(0).forEach((reply) => reply()));

  for (const pings of [1, 1, 5]) {
    for (let i = 0; i < pings; i++) liveness.ping();
    answerAfter(pings === 1 ? 10 : 3000);
  }
  t.equal(liveness.baseRttMs, 10);
  for (let i = 0; i < 3; i++) void (liveness.ping(), answerAfter(200));
  t.equal(liveness.baseRttMs, 200, 'a longer route does');
});

t.test('a host whose every tunnel freezes under the probe is evicted', async (t) => {
  const relay = await closing(t, startRelay(sshd));
  const probe = ({ dialer }) => (relay.forget(), dialer.dial(echo.address));
  const healthCheck = { probe, intervalMs: 20, timeoutMs: 60_000, failures: 1 };
  const pool = await closing(
    t,
    createPool({ hosts: [relay.address], ...sshd.options, hedgeMs: 30, healthCheck }),
  );
  t.match(await nextEvent(pool, 'state', { to: 'draining' }), { error: { reason: 'unhealthy' } });
});

t.test('a reset after one refused key is an outage, not a refused login', async (t) => {
  const host = await closing(
    t,
    startSshd({ flavour: 'openssh', password: 'secret', keyboardInteractive: true }),
  );
  const relay = await closing(t, startRelay(host));
  const auth = [
    { privateKey: makeKey().privateKey },
    { keyboardInteractive: () => new Promise(() => relay.reset()) },
  ];
  await t.rejects(connect(relay.address, { ...host.options, auth }), {
    reason: 'unreachable',
    retryable: true,
  });
});

t.test('a tunnel with too many abandoned opens fails no dial of the pool', async (t) => {
  const pool = await closing(t, createPool({ hosts: [sshd.address], ...sshd.options }));
  await pool.ready();
  const giveUp = new AbortController();
  const abandoned = Array.from({ length: 800 }, () =>
    rejection(pool.dial('127.0.0.1:1', { signal: giveUp.signal })),
  );
  giveUp.abort();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  await Promise.all(abandoned);
});

t.test('a slot is free in the instant in which its socket is destroyed', async (t) => {
  const limits = { socketsPerHost: 1, waitingDials: 0 };
  const pool = await closing(t, createPool({ hosts: [sshd.address], ...sshd.options, limits }));
  await pool.ready();
  (await pool.dial(echo.address)).destroy();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('dials that wait for a stuck host are not routed again for each dial to a good one', async (t) => {
  const stuck = await closing(t, startRelay(sshd, { stallAt: 'version' }));
  let calls = 0;
  const route = (to) => (calls++, [to.port === echo.port ? sshd.address : stuck.address]);
  const pool = await closing(t, createPool({ hosts: [sshd.address, stuck.address], ...sshd.options, route }));
  await pool.ready();
  for (let port = 1; port <= 20; port++) pool.dial({ host: '127.0.0.1', port }).catch(() => {});
  await roundTrip(await pool.dial(echo.address));
  t.equal(calls, 21);
});

t.test('a half-open upload fails when its tunnel is lost', async (t) => {
  const relay = await closing(t, startRelay(sshd));
  const quiet = await closing(
    t,
    startTarget((socket) => socket.end('ready').resume()),
  );
  const tunnel = await closing(t, connect(relay.address, sshd.options));
  const socket = await tunnel.dial(quiet.address, { allowHalfOpen: true });
  await once(socket.resume(), 'end');
  relay.blackHole();
  await new Promise((resolve) => socket.write('never arrives', resolve));
  relay.reset();
  t.match(await once(socket, 'error'), [{ reason: 'lost' }]);
});

t.test('a large write that makes progress holds off the idle timeout', async (t) => {
  const sink = await closing(
    t,
    startTarget((socket) => socket.resume()),
  );
  const tunnel = await closing(t, connect(sshd.address, sshd.options));
  const refreshes = t.capture(Object.getPrototypeOf(setTimeout(() => {}, 0)), 'refresh', function () {
    return this;
  });
  for (const socket of [
    await tunnel.dial(sink.address),
    createSocket(tunnel).connect(sink.port, sink.host),
  ]) {
    refreshes();
    await new Promise((resolve) => socket.setTimeout(60_000).write(Buffer.alloc(64 * 65_536), resolve));
    t.ok(refreshes().length >= 64, 'its timer restarts with each part');
    socket.destroy();
  }
});

t.test("small unread chunks do not keep other sockets' bytes alive", async (t) => {
  const host = await closing(
    t,
    startTarget((socket) => socket.end(Buffer.alloc(100))),
  );
  const tunnel = await closing(t, connect(sshd.address, sshd.options));
  const sockets = await Promise.all(Array.from({ length: 200 }, () => tunnel.dial(host.address)));
  await until(() => sockets.every((socket) => socket.readableLength === 100));
  const pinned = Math.max(...sockets.map((socket) => socket.read().buffer.byteLength));
  t.ok(pinned <= Buffer.poolSize, `the largest is a view of ${pinned} bytes`);
});

t.test('a lookup that rejects fails the attempt, and a password in a target is not shown', async (t) => {
  const lookup = async () => Promise.reject(new Error('no DNS today'));
  const failed = { reason: 'unreachable', phase: 'resolve', message: /no DNS today/ };
  await t.rejects(connect('node.test', { ...sshd.options, lookup }), failed);
  const tunnel = await closing(t, connect(sshd.address, sshd.options));
  t.notMatch((await rejection(tunnel.dial('app:hunter2@db:5432'))).message, /hunter2/);
});

t.test('an EOF that comes with the open is not lost', async (t) => {
  const curt = await closing(
    t,
    startTarget((socket) => socket.end()),
  );
  const relay = await closing(t, startRelay(sshd));
  const tunnel = await closing(t, connect(relay.address, sshd.options));
  relay.link.delayMs = 5;
  const sockets = Array.from({ length: 20 }, async (_, index) => {
    const socket =
      index % 2 ? await tunnel.dial(curt.address) : createSocket(tunnel).connect(curt.port, curt.host);
    await once(socket, 'end');
    return socket.bytesRead;
  });
  t.same(await Promise.all(sockets), Array(20).fill(0));
});

t.test('createSocket gives a finished download whole before it reports a cut upload', async (t) => {
  const relay = await closing(t, startRelay(sshd));
  const source = await closing(
    t,
    startTarget((socket) => socket.end(Buffer.alloc(5000)).resume()),
  );
  const tunnel = await closing(t, connect(relay.address, sshd.options));
  let inner;
  const dial = async (...args) => (inner = await tunnel.dial(...args));
  const socket = createSocket({ dial }).connect(source.port, source.host);
  await until(() => inner?.readableEnded);
  await new Promise((resolve) => socket.write('more', resolve));
  relay.reset();
  await until(() => inner.closed);
  t.equal(socket.read().length, 5000);
  t.match(await once(socket, 'error'), [{ reason: 'lost' }]);
});

t.test('a command that was given up does not hold up a drain', async (t) => {
  const tunnel = await connect(sshd.address, sshd.options);
  const flag = join(sshd.dir, 'running');
  t.teardown(() => rmSync(flag));
  const stubborn = `trap "" TERM; touch ${flag}; echo more than ten bytes; while [ -e ${flag} ]; do sleep 0.1; done`;
  await t.rejects(tunnel.exec(stubborn, { stdin: 'x', maxBuffer: 10 }), { reason: 'overloaded' });
  await t.resolves(tunnel.close({ drainMs: 2 ** 31 - 1 }));
});

t.test('a thin stream beside a download is copied, and the download is not', async (t) => {
  const [thin, bulk] = [new ReceiveBuffer(), new ReceiveBuffer()];
  const slab = Buffer.alloc(512 * 1024);
  let [tunnelBytes, last] = [0, {}];
  for (let round = 0; round < 10; round++) {
    for (let packet = 0; packet < 15; packet++) bulk.push(slab.subarray(0, 32_768), (tunnelBytes += 32_768));
    thin.push(slab.subarray(0, 20_000), (tunnelBytes += 20_000));
    t.not(thin.shift().buffer, slab.buffer);
    while (!bulk.empty) last = bulk.shift();
  }
  t.equal(last.buffer, slab.buffer);
});
