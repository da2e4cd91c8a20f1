import t from 'tap';
import { pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf, statesOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall, startSynDropper } from '../../fixtures/stalls.js';
import { roundTrip, startEcho, startTarget } from '../../fixtures/targets.js';
import { nextEvent, rejection, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const patient = {
  resolveMs: NEVER_MS,
  connectMs: NEVER_MS,
  versionMs: NEVER_MS,
  handshakeMs: NEVER_MS,
  authMs: NEVER_MS,
};

t.test('with three hosts of four stuck, 100 of 100 dials succeed without waiting for them', async (t) => {
  const hosts = named({
    syn: await own(t, startSynDropper()),
    version: await own(t, startStall('silence')),
    auth: await own(t, startRelay(sshd, { stallAt: 'auth' })),
    good: sshd,
  });
  const pool = poolOf(t, sshd, { hosts, deadlines: patient });
  const answers = await Promise.all(
    Array.from({ length: 100 }, async () => {
      const socket = await pool.dial(echo.address);
      return `${await roundTrip(socket)} ${socket.via}`;
    }),
  );
  t.strictSame(answers, Array(100).fill('hello good'));
  t.strictSame(statesOf(pool), {
    syn: 'connecting',
    version: 'connecting',
    auth: 'connecting',
    good: 'ready',
  });
});

t.test('one good host behind 1,000 stuck ones waits for none of them', async (t) => {
  const stuck = await own(t, startStall('silence'));
  const hosts = Array.from({ length: 1000 }, (_, i) => ({
    name: `stuck-${i}`,
    host: stuck.host,
    port: stuck.port,
  }));
  const pool = poolOf(t, sshd, { hosts: [...hosts, ...named({ good: sshd })], deadlines: patient });
  const socket = await pool.dial(echo.address);
  t.equal(`${await roundTrip(socket)} ${socket.via}`, 'hello good');
  await within(pool.close(), 'close');
  await until(() => stuck.sockets.size === 0);
});

t.test('lookups that hang delay no other host, and do not pile up', async (t) => {
  const asked = [];
  const lookup = (name, _options, callback) =>
    name === 'good.test' ? callback(null, [{ address: sshd.host, family: 4 }]) : asked.push(name);
  const pool = poolOf(t, sshd, {
    hosts: ['stuck.test', `good.test:${sshd.port}`],
    lookup,
    deadlines: { resolveMs: 50 },
  });
  const hosts = pool.status().map(({ name }) => name);
  t.equal(await roundTrip(await pool.dial(echo.address, { hosts })), 'hello');
  await until(() => pool.status()[0].failures >= 3);
  t.strictSame(asked, ['stuck.test']);
});

t.test('a dial made while sshd is down succeeds when it is back', async (t) => {
  const server = await own(t, startSshd());
  const pool = poolOf(t, server);
  await pool.ready();
  await server.stop();
  const dial = pool.dial(echo.address);
  await until(() => pool.status()[0].failures >= 3);
  await server.start();
  t.equal(await roundTrip(await dial), 'hello');
});

t.test('a stuck attempt is destroyed, and the host comes back', async (t) => {
  const relay = await own(t, startRelay(sshd, { stallAt: 'version' }));
  const pool = poolOf(t, sshd, { hosts: [relay.address], deadlines: { versionMs: 500 } });
  const dial = pool.dial(echo.address);
  const first = await nextEvent(relay, 'connection');
  relay.link.stallAt = undefined;
  t.equal(await roundTrip(await dial), 'hello');
  t.equal(first.isClientClosed, true);
});

t.test('a dial moves on when its tunnel dies before the channel opens', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address], hedgeMs: NEVER_MS });
  await pool.ready();
  const [first] = relay.connections;
  first.up.hold();
  const dial = pool.dial(echo.address);
  await first.stalled;
  relay.reset();
  t.equal(await roundTrip(await dial), 'hello');
});

t.test('an empty pool waits for its first host', async (t) => {
  const pool = poolOf(t, sshd, { hosts: [] });
  const dial = pool.dial(echo.address);
  await fails(t, pool.dial(echo.address, { timeoutMs: 100 }), {
    reason: 'no-host',
    phase: 'wait',
    candidates: [],
  });
  pool.update([sshd.address]);
  t.equal(await roundTrip(await dial), 'hello');
});

t.test('with every host failing in its own way, the error lists each and its cause', async (t) => {
  const web = await own(
    t,
    startTarget((socket) => socket.resume().end('HTTP/1.1 400 Bad Request\r\n\r\n')),
  );
  const hosts = [
    ...named({ refusing: { host: '127.0.0.1', port: await freePort() }, web }),
    { ...named({ hung: await own(t, startStall('silence')) })[0], deadlines: { versionMs: 100 } },
    { ...named({ locked: sshd })[0], auth: { privateKey: makeKey().privateKey } },
    { ...named({ impostor: sshd })[0], hostKeys: pinnedHostKeys([makeKey().publicKey]) },
    { name: 'mistyped', host: sshd.host, port: 70_000 },
  ];
  const pool = poolOf(t, sshd, { hosts });
  await until(() => pool.status().every((host) => host.lastError));
  const error = await fails(t, pool.dial(echo.address, { timeoutMs: 200 }), {
    reason: 'no-host',
    code: 'EHOSTUNREACH',
    phase: 'wait',
    retryable: true,
  });
  t.strictSame(Object.fromEntries(error.candidates.map(({ host, error }) => [host, error.reason])), {
    refusing: 'unreachable',
    web: 'protocol',
    hung: 'timeout',
    locked: 'auth',
    impostor: 'host-key-changed',
    mistyped: 'config',
  });
  for (const { name } of hosts) t.match(error.message, name);
});

t.test('a dial fails at once when no candidate can get better by waiting', async (t) => {
  const pool = poolOf(t, sshd, { auth: { privateKey: makeKey().privateKey } });
  for (const when of ['while it waits', 'when it starts']) {
    const error = await fails(t, pool.dial(echo.address, { timeoutMs: NEVER_MS }), {
      reason: 'no-host',
      retryable: false,
    });
    t.strictSame(
      error.candidates.map(({ state, error }) => [state, error.reason]),
      [['backoff', 'auth']],
      when,
    );
  }
});

t.test('at its deadline a dial that had a tunnel is a timeout', async (t) => {
  const slow = await own(t, startSynDropper());
  const pool = poolOf(t, sshd, { deadlines: { dialMs: 300 } });
  await pool.ready({ timeoutMs: NEVER_MS });
  await fails(t, pool.dial(slow.address), { reason: 'timeout', phase: 'channel', host: sshd.address });
  slow.accept();
  await until(() => slow.seen.closed === 1);
  t.equal(pool.status()[0].sockets, 0);
});

t.test('aborting a dial cancels no attempt', async (t) => {
  const relay = await own(t, startRelay(sshd, { stallAt: 'handshake' }));
  const pool = poolOf(t, sshd, { hosts: [relay.address] });
  const controller = new AbortController();
  const dial = rejection(pool.dial(echo.address, { signal: controller.signal }));
  await nextEvent(relay, 'stall');
  controller.abort('enough');
  t.equal(await dial, 'enough');
  relay.resume();
  await pool.ready();
  t.equal(relay.connections.length, 1);
});

t.test('keepalive finds a dead tunnel, and the host comes back', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address], keepalive: { intervalMs: 100, timeoutMs: 700 } });
  await roundTrip(await pool.dial(echo.address));
  relay.forget();
  isError(t, (await nextEvent(pool, 'state', { from: 'ready' })).error, {
    reason: 'lost',
    phase: 'keepalive',
  });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('dials that wait for a stuck host are not routed again for each dial to a good one', async (t) => {
  const stuck = await own(t, startRelay(sshd, { stallAt: 'version' }));
  let calls = 0;
  const route = (to) => (calls++, [to.port === echo.port ? sshd.address : stuck.address]);
  const pool = poolOf(t, sshd, { hosts: [sshd.address, stuck.address], route });
  await pool.ready();
  for (let port = 1; port <= 20; port++) pool.dial({ host: '127.0.0.1', port }).catch(() => {});
  await roundTrip(await pool.dial(echo.address));
  t.equal(calls, 21);
});
