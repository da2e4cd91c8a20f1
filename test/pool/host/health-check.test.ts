import t from 'tap';
import { retriesElsewhere } from '../../fixtures/barriers.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startSynDropper } from '../../fixtures/stalls.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, record, until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

/** A probe whose every call waits for the test's verdict. */
function manualProbe() {
  const calls = [];
  return {
    calls,
    probe: (context) => new Promise((pass, fail) => calls.push({ ...context, pass, fail })),
    next: () => until(() => calls.shift(), 'a probe'),
  };
}

/** The first tunnel may or may not be probed before it is ready. */
async function passUntilReady(pool, { calls }) {
  await until(() => {
    if (pool.status().every(({ state }) => state === 'ready')) return true;
    calls.shift()?.pass();
  });
}

t.test("a probe gets its host's name and dials through that host", async (t) => {
  const seen = new Set();
  const probe = async ({ dialer, host, signal }) => {
    const socket = await dialer.dial(echo.address, { signal });
    seen.add(`${host} ${socket.via} ${await roundTrip(socket)}`);
  };
  poolOf(t, sshd, { hosts: named({ a: sshd, b: sshd }), healthCheck: { probe, intervalMs: 50 } });
  await until(() => seen.size >= 2);
  t.strictSame([...seen].sort(), ['a a hello', 'b b hello']);
});

t.test('only failures in a row evict, and the host is ready again only when a probe passes', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const manual = manualProbe();
  const pool = poolOf(t, sshd, {
    hosts: named({ a: relay }),
    drainMs: NEVER_MS,
    healthCheck: { probe: manual.probe, intervalMs: 10, timeoutMs: NEVER_MS },
  });
  await passUntilReady(pool, manual);
  const socket = await pool.dial(echo.address);
  const changes = record(pool, 'state');
  for (const verdict of ['fail', 'fail', 'pass', 'fail', 'fail'])
    (await manual.next())[verdict](new Error('sick'));
  const third = await manual.next();
  t.strictSame(changes, []);

  third.fail(new Error('sick'));
  const { error } = await nextEvent(pool, 'state', { from: 'ready' });
  isError(
    t,
    error,
    { reason: 'unhealthy', code: 'ECONNRESET', phase: 'probe', host: 'a', retryable: true },
    /3 times in a row: see this error's cause$/,
  );
  t.equal(error.cause.message, 'sick');
  t.equal(await roundTrip(socket), 'hello', 'the evicted tunnel drains');

  const dial = pool.dial(echo.address);
  (await manual.next()).fail(new Error('sick'));
  const recovery = await manual.next();
  t.strictSame(
    changes.filter(({ to }) => to === 'ready'),
    [],
  );
  recovery.pass();
  t.equal(await roundTrip(await dial), 'hello');
  t.equal(relay.connections[0].isClientClosed, true);
});

t.test('sockets that outlast the drain of an evicted tunnel fail as unhealthy', async (t) => {
  let sick = false;
  const probe = () => {
    if (sick) throw new Error('thrown, not rejected');
    return Promise.resolve();
  };
  const pool = poolOf(t, sshd, { drainMs: 50, healthCheck: { probe, intervalMs: 20, failures: 1 } });
  const socket = await pool.dial(echo.address);
  sick = true;
  await fails(t, readText(socket), { reason: 'unhealthy' });
});

t.test('a probe that hangs is aborted and counts, and its socket is closed', async (t) => {
  const target = await own(t, startEcho());
  const signals = [];
  const probe = async ({ dialer, signal }) => {
    signals.push(signal);
    await readText(await dialer.dial(target.address));
  };
  const pool = poolOf(t, sshd, {
    drainMs: NEVER_MS,
    backoff: { initialMs: 20_000 },
    healthCheck: { probe, intervalMs: 20, timeoutMs: 500, failures: 2 },
  });
  isError(t, (await nextEvent(pool, 'state', (event) => event.error)).error, { reason: 'unhealthy' });
  t.ok(signals.every((signal) => signal.aborted));
  await until(() => target.accepted && target.sockets.size === 0);
});

for (const verdict of ['pass', 'fail']) {
  t.test(`a stale probe's ${verdict} does not revive a removed host`, async (t) => {
    const relay = await own(t, startRelay(sshd));
    const manual = manualProbe();
    const pool = poolOf(t, sshd, {
      hosts: [relay.address],
      healthCheck: { probe: manual.probe, intervalMs: 10, timeoutMs: NEVER_MS, failures: 1 },
    });
    const stale = await manual.next();
    pool.update([]);
    await until(() => pool.status().length === 0);
    t.equal(stale.signal.aborted, true);
    stale[verdict](new Error('late'));
    await retriesElsewhere(t, sshd);
    t.strictSame([pool.status(), relay.connections.length, manual.calls], [[], 1, []]);
  });
}

t.test("a stale probe's failure does not harm a newer tunnel", async (t) => {
  const relay = await own(t, startRelay(sshd));
  const manual = manualProbe();
  const pool = poolOf(t, sshd, {
    hosts: [relay.address],
    healthCheck: { probe: manual.probe, intervalMs: 10, timeoutMs: NEVER_MS, failures: 1 },
  });
  await passUntilReady(pool, manual);
  const stale = await manual.next();
  relay.reset();
  await nextEvent(pool, 'state', { from: 'ready' });
  await passUntilReady(pool, manual);
  stale.fail(new Error('late'));
  for (let probes = 0; probes < 3; probes++) (await manual.next()).pass();
  t.strictSame([pool.status()[0].state, relay.connections.length], ['ready', 2]);
});

t.test('a host with every slot taken is not evicted for it', async (t) => {
  let passed = 0;
  const probe = async ({ dialer }) => {
    await roundTrip(await dialer.dial(echo.address));
    passed++;
  };
  const pool = poolOf(t, sshd, {
    limits: { socketsPerHost: 1 },
    healthCheck: { probe, intervalMs: 20, failures: 1 },
  });
  const socket = await pool.dial(echo.address);
  const before = passed;
  await until(() => passed > before + 3);
  t.equal(await roundTrip(socket), 'hello');
});

t.test('probes of many hosts are staggered', async (t) => {
  const probedAt = new Map();
  const readyAt = new Map();
  const hosts = Array.from({ length: 12 }, (_, i) => ({ name: `h${i}`, host: sshd.host, port: sshd.port }));
  const probe = async ({ host }) =>
    readyAt.has(host) && !probedAt.has(host) && probedAt.set(host, performance.now());
  const pool = poolOf(t, sshd, { hosts, healthCheck: { probe, intervalMs: 2000 } });
  pool.on('state', ({ host, to }) => to === 'ready' && readyAt.set(host, performance.now()));
  await until(() => probedAt.size === hosts.length);
  const delays = hosts.map(({ name }) => Math.round(probedAt.get(name) - readyAt.get(name)));
  t.ok(Math.max(...delays) - Math.min(...delays) > 400, `first probes came after ${delays} ms`);
});

t.test('a host whose every tunnel freezes under the probe is evicted', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const probe = ({ dialer }) => (relay.forget(), dialer.dial(echo.address));
  const healthCheck = { probe, intervalMs: 20, timeoutMs: 60_000, failures: 1 };
  const pool = poolOf(t, sshd, { hosts: [relay.address], hedgeMs: 30, healthCheck });
  t.match(await nextEvent(pool, 'state', { to: 'draining' }), { error: { reason: 'unhealthy' } });
});

t.test('a probe that fails everywhere at once leaves minReady hosts', async (t) => {
  const manual = manualProbe();
  const pool = poolOf(t, sshd, {
    hosts: named({ a: sshd, b: sshd, c: sshd }),
    backoff: { initialMs: NEVER_MS },
    healthCheck: { probe: manual.probe, intervalMs: 10, timeoutMs: NEVER_MS, failures: 1, minReady: 2 },
  });
  for (const probes of [3, 2, 2]) {
    await until(() => manual.calls.length === probes);
    for (const call of manual.calls.splice(0)) call.fail(new Error('sick'));
  }
  const ready = pool.status().filter(({ state }) => state === 'ready');
  t.equal(ready.length, 2);
  isError(t, ready[0].lastError, { reason: 'unhealthy' }, /minReady/);
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('an evicted host comes back when fewer than minReady are left', async (t) => {
  const kept = await own(t, startRelay(sshd));
  const probe = async ({ host }) => host === 'evicted' && Promise.reject(new Error('sick'));
  const pool = poolOf(t, sshd, {
    hosts: named({ evicted: sshd, kept }),
    healthCheck: { probe, intervalMs: 10, failures: 1, minReady: 1 },
  });
  await nextEvent(pool, 'state', { host: 'evicted', to: 'backoff' });
  kept.blackHole();
  kept.reset();
  await nextEvent(pool, 'state', { host: 'kept', to: 'backoff' });
  t.equal((await pool.dial(echo.address)).destroy().via, 'evicted');
});

t.test('a probe does not count as failed when abandoned dials have its tunnel replaced', async (t) => {
  const [manual, hole] = [manualProbe(), await own(t, startSynDropper())];
  const healthCheck = { probe: manual.probe, intervalMs: 10, timeoutMs: NEVER_MS, failures: 1 };
  const pool = poolOf(t, sshd, { healthCheck, hedgeMs: NEVER_MS });
  await pool.ready();
  const changes = record(pool, 'state');
  for (let tunnels = 0; tunnels < 3; tunnels++) {
    const { signal } = await manual.next();
    const giveUp = new AbortController();
    for (let i = 0; i < 256; i++) pool.dial(hole.address, { signal: giveUp.signal }).catch(() => {});
    giveUp.abort();
    await until(() => signal.aborted);
  }
  await manual.next();
  t.strictSame(changes, []);
});
