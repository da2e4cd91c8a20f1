import { EventEmitter } from 'node:events';
import { Gauge, register, Registry } from 'prom-client';
import t from 'tap';
import { createOnDemandPool, createPool } from 'tunnelpool';
import { registerMetrics } from 'tunnelpool/metrics';
import { startBastion } from '../fixtures/bastion.js';
import { startKeeperHost } from '../fixtures/keepers.js';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { startStall } from '../fixtures/stalls.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { nextEvent, rejection, until } from '../fixtures/waits.js';

const [one, other, echo] = [await startBastion(), await startBastion(), await startEcho()];
t.teardown(() => Promise.all([one.close(), other.close(), echo.close()]));

/** The samples as Prometheus would read them, without the prefix that they all must have. */
async function scrape(registry) {
  const lines = (await registry.metrics()).split('\n').filter((line) => /^\w/.test(line));
  return Object.fromEntries(
    lines
      .map((line) => /^tunnelpool_(\S+) (\S+)$/.exec(line))
      .map(([, name, value]) => [name, Number(value)]),
  );
}

/** Waits for the event too, which comes after the dial has returned. */
async function dial({ pool }, to = echo.address, options = undefined) {
  const ended = nextEvent(pool, 'dial');
  return pool.dial(to, options).finally(() => ended);
}

async function send(bastion, text) {
  await roundTrip(await dial(bastion), text);
  await bastion.noOpenSockets();
}

function registered(t, ...pools) {
  const registry = new Registry();
  const undos = pools.map((pool) => registerMetrics(pool, registry));
  t.teardown(() => undos.forEach((undo) => undo()));
  return { registry, undos };
}

t.test('a host of several tunnels is one host, whose sockets, bytes and attempts add up', async (t) => {
  const pool = createPool({ ...one.sshd.options, hosts: [one.sshd.address], tunnels: { min: 2 } });
  t.teardown(() => pool.close({ drainMs: 0 }));
  const { registry } = registered(t, pool);
  await until(() => pool.status()[0].tunnels === 2);
  for (const socket of [await dial({ pool }), await dial({ pool })]) {
    await new Promise((resolve) => socket.once('data', resolve).write('12'));
  }
  t.has(await scrape(registry), {
    'hosts{state="ready"}': 1,
    'attempts_total{outcome="ok"}': 2,
    open_sockets: 2,
    'bytes_total{direction="read"}': 4,
    races_total: 0,
  });
});

t.test('counts dials by outcome, open sockets and bytes', async (t) => {
  const { registry } = registered(t, one.pool);
  await send(one, '12345');
  await rejection(dial(one, `127.0.0.1:${await freePort()}`));
  const stop = new AbortController();
  const aborted = rejection(dial(one, echo.address, { signal: stop.signal }));
  stop.abort();
  await aborted;
  const open = await dial(one);
  await new Promise((resolve) => open.once('data', resolve).write('67'));
  t.has(await scrape(registry), {
    'dials_total{outcome="ok"}': 2,
    'dials_total{outcome="target-unreachable"}': 1,
    'dials_total{outcome="aborted"}': 1,
    dial_duration_seconds_count: 4,
    'dial_duration_seconds_bucket{le="30"}': 4,
    open_sockets: 1,
    'bytes_total{direction="read"}': 7,
    'bytes_total{direction="written"}': 7,
    races_total: 0,
  });
  open.destroy();
  await one.noOpenSockets();
  t.has(await scrape(registry), { open_sockets: 0, 'bytes_total{direction="read"}': 7 });
});

t.test('counts hosts by state, attempts by outcome, and the time of each phase', async (t) => {
  const hosts = [one.sshd.address, `127.0.0.1:${await freePort()}`, 'not a host'];
  const pool = createPool({ ...one.sshd.options, hosts, backoff: { initialMs: 600_000, maxMs: 600_000 } });
  t.teardown(() => pool.close());
  const { registry } = registered(t, pool);
  const [{ phasesMs }] = await Promise.all([
    nextEvent(pool, 'attempt', { host: hosts[0] }),
    nextEvent(pool, 'state', { to: 'ready' }),
    nextEvent(pool, 'state', { to: 'backoff' }),
  ]);
  t.has(await scrape(registry), {
    'hosts{state="ready"}': 1,
    'hosts{state="backoff"}': 1,
    'hosts{state="closed"}': 1,
    'hosts{state="connecting"}': 0,
    'attempts_total{outcome="ok"}': 1,
    'attempts_total{outcome="unreachable"}': 1,
    'phase_duration_seconds_count{phase="auth"}': 1,
    'phase_duration_seconds_sum{phase="auth"}': phasesMs.auth / 1000,
  });
});

t.test('counts a race', async (t) => {
  const own = await startBastion({ hedgeMs: 30 });
  t.teardown(() => own.close());
  const { registry } = registered(t, own.pool);
  own.relay.forget();
  await send(own, 'a');
  t.ok((await scrape(registry)).races_total >= 1);
});

t.test('more targets add no series', async (t) => {
  const { registry } = registered(t, one.pool);
  const refuse = async () => rejection(dial(one, `127.0.0.1:${await freePort()}`));
  await refuse();
  const before = Object.keys(await scrape(registry));
  for (let count = 0; count < 10; count++) await refuse();
  t.same(Object.keys(await scrape(registry)), before);
});

t.test('pools in one registry are summed, and no counter falls when one leaves', async (t) => {
  const { registry, undos } = registered(t, one.pool, other.pool, other.pool);
  await send(one, '1');
  await send(other, '23');
  t.has(await scrape(registry), { 'hosts{state="ready"}': 2, 'dials_total{outcome="ok"}': 2 });
  await send(one, '4');
  undos[0]();
  undos[1]();
  undos[1]();
  await send(one, 'not counted');
  t.has(await scrape(registry), {
    'hosts{state="ready"}': 1,
    'dials_total{outcome="ok"}': 3,
    'bytes_total{direction="read"}': 4,
  });
  undos[2]();
  t.same(await scrape(registry), {});
});

t.test('registering again, after the undo or a clear, starts from zero', async (t) => {
  for (const remove of [(undo) => undo(), () => register.clear()]) {
    const first = registerMetrics(one.pool);
    await send(one, 'old');
    remove(first);
    const second = registerMetrics(one.pool);
    first();
    await send(one, 'x');
    t.has(await scrape(register), { 'dials_total{outcome="ok"}': 1, 'bytes_total{direction="read"}': 1 });
    second();
    t.same(await scrape(register), {});
  }
});

t.test('an OpenMetrics registry works, and is left empty', async (t) => {
  const registry = new Registry(Registry.OPENMETRICS_CONTENT_TYPE);
  const undo = registerMetrics(one.pool, registry);
  await send(one, 'x');
  t.has(await scrape(registry), { 'dials_total{outcome="ok"}': 1 });
  undo();
  t.same(await scrape(registry), {});
});

t.test('a bad argument or a taken name changes nothing', async (t) => {
  const registry = new Registry();
  t.throws(() => registerMetrics(one.pool.host('bastion'), registry), {
    reason: 'config',
    message: /^pool must be/,
  });
  t.throws(() => registerMetrics(new EventEmitter(), registry), { reason: 'config', message: /^pool must/ });
  t.same(registry.getMetricsAsArray(), []);
  t.throws(() => registerMetrics(one.pool, {}), { reason: 'config', message: /^registry must be/ });
  new Gauge({ name: 'tunnelpool_races_total', help: 'theirs', registers: [registry] });
  t.throws(() => registerMetrics(one.pool, registry), {
    reason: 'config',
    message: /tunnelpool_races_total/,
  });
  t.same(await scrape(registry), { races_total: 0 });
});

t.test('every outcome starts at 0, so that increase() sees a first failure', async (t) => {
  const { registry } = registered(t, one.pool);
  const before = await scrape(registry);
  for (const outcome of ['ok', 'aborted', 'auth', 'timeout', 'no-host', 'target-unreachable'])
    t.has(before, { [`attempts_total{outcome="${outcome}"}`]: 0, [`dials_total{outcome="${outcome}"}`]: 0 });
  await rejection(dial(one, `127.0.0.1:${await freePort()}`));
  const after = await scrape(registry);
  t.equal(after['dials_total{outcome="target-unreachable"}'], 1);
  t.strictSame(Object.keys(after), Object.keys(before), 'and a failure adds no series');
});

t.test('counts a lost tunnel and its sockets, and those that a drain cuts', async (t) => {
  const { pool, relay } = await own(t, startBastion({ hedgeMs: NEVER_MS }));
  const { registry } = registered(t, pool);
  const open = (count) =>
    Promise.all(
      Array.from({ length: count }, async () => (await pool.dial(echo.address)).on('error', () => {})),
    );
  t.has(await scrape(registry), { 'tunnels_lost_total{reason="lost"}': 0, sockets_cut_total: 0 });
  await open(10);
  relay.reset();
  await nextEvent(pool, 'tunnel', { open: false });
  await open(2);
  await pool.close({ drainMs: 0 });
  const samples = await scrape(registry);
  t.has(samples, { 'tunnels_lost_total{reason="lost"}': 1, sockets_cut_total: 12 });
  t.notOk('tunnels_lost_total{reason="closed"}' in samples);
});

t.test('counts the dials that wait, in either kind of pool', async (t) => {
  const stuck = await own(t, startStall('silence'));
  const pool = poolOf(t, one.sshd, { hosts: [stuck.address] });
  const tenants = await own(t, createOnDemandPool({ ...one.sshd.options, allowAddress: () => true }));
  const { registry } = registered(t, pool, tenants);
  const stop = new AbortController();
  const dialers = [pool, pool, tenants.host('a', stuck.address), tenants.host('b', stuck.address)];
  const dials = dialers.map((dialer) => rejection(dialer.dial(echo.address, { signal: stop.signal })));
  await until(async () => (await scrape(registry)).waiting_dials === 4);
  stop.abort();
  await Promise.all(dials);
  t.equal((await scrape(registry)).waiting_dials, 0);
});

t.test('counts a resume', async (t) => {
  const sshd = await own(t, startKeeperHost());
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address], resume: true });
  const { registry } = registered(t, pool);
  const socket = await pool.dial(echo.address);
  relay.reset();
  await roundTrip(socket);
  await until(() => pool.status()[0].resumes > 0);
  const [samples, [{ resumes }]] = await Promise.all([scrape(registry), pool.status()]);
  t.has(samples, { resumes_total: resumes, sockets_cut_total: 0, 'tunnels_lost_total{reason="lost"}': 0 });
});

t.test('labels keep pools apart, and leave with their pool', async (t) => {
  const registry = new Registry();
  const undoOne = registerMetrics(one.pool, registry, { labels: { pool: 'one', zone: 'x' } });
  t.teardown(registerMetrics(other.pool, registry, { labels: { zone: 'x', pool: 'other' } }));
  await send(one, '123');
  const samples = await scrape(registry);
  t.has(samples, {
    'bytes_total{pool="one",zone="x",direction="read"}': 3,
    'bytes_total{pool="other",zone="x",direction="read"}': 0,
    'dial_duration_seconds_count{pool="one",zone="x"}': 1,
    'hosts{pool="other",zone="x",state="ready"}': 1,
  });
  undoOne();
  t.strictSame(
    Object.keys(await scrape(registry)).sort(),
    Object.keys(samples)
      .filter((name) => !name.includes('pool="one"'))
      .sort(),
  );
  t.strictSame(
    Object.keys(samples).filter((name) => !name.includes('zone="x"')),
    [],
  );
  t.throws(() => registerMetrics(one.pool, registry), {
    reason: 'config',
    message: /same names.*pool, zone/,
  });
});

t.test('bad labels are refused, and change nothing', async (t) => {
  const registry = new Registry();
  for (const labels of [
    'a',
    null,
    ['a'],
    { 'a-b': 'c' },
    { __a: 'b' },
    { state: 'a' },
    { le: 'a' },
    { a: 1 },
  ])
    t.throws(() => registerMetrics(one.pool, registry, { labels }), { reason: 'config', message: /labels/ });
  t.strictSame(registry.getMetricsAsArray(), []);
});
