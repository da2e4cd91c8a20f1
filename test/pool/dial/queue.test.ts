import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { startRaceScene } from '../../fixtures/pools.js';
import { blockFor, isError, named, NEVER_MS, poolOf } from '../../fixtures/scene.js';
import { roundTrip } from '../../fixtures/targets.js';
import { nextEvent, until, within } from '../../fixtures/waits.js';

const { sshd, echo, relayed, ask, readyPool } = await startRaceScene(t);
const down = { host: '127.0.0.1', port: await freePort() };

t.test('a full host serves by order of arrival, however each call names it', async (t) => {
  const pool = await readyPool(t, { a: sshd }, { limits: { socketsPerHost: 1 } });
  const holder = await pool.dial(echo.address);
  const calls = {
    any: () => pool.dial(echo.address).then(roundTrip),
    pinned: () => pool.host('a').dial(echo.address).then(roundTrip),
    listed: () => pool.dial(echo.address, { hosts: ['a'] }).then(roundTrip),
    exec: () => pool.host('a').exec('true'),
  };
  const [asked, served] = [['any', 'pinned', 'any', 'exec', 'any', 'listed', 'pinned', 'any'], []];
  const all = asked.map((kind) => calls[kind]().then(() => served.push(kind)));
  holder.destroy();
  await within(Promise.all(all), 'every call');
  t.strictSame(served, asked);
});

t.test('a dial whose tunnel dies keeps its place', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { a: relay }, { limits: { socketsPerHost: 1 }, hedgeMs: NEVER_MS });
  relay.forget();
  const served = [];
  const all = [1, 2, 3].map((n) => ask(pool).then(() => served.push(n)));
  relay.reset();
  await Promise.all(all);
  t.strictSame(served, [1, 2, 3]);
});

t.test("a dead host's dials make room for those of a host that reconnects", async (t) => {
  const relay = await relayed(t, { stallAt: 'version' });
  const pool = poolOf(t, sshd, {
    hosts: named({ down, late: relay }),
    limits: { waitingDials: 6 },
    deadlines: { dialMs: NEVER_MS },
  });
  const shed = [];
  for (let n = 1; n <= 6; n++)
    pool
      .host('down')
      .dial(echo.address)
      .catch((error) => shed.push([n, error]));
  const dials = [ask(pool.host('late')), ask(pool.host('late'))];
  relay.resume();
  t.strictSame(await Promise.all(dials), ['late', 'late']);
  t.strictSame(
    shed.map(([n]) => n),
    [6, 5],
    'the newest of them gave way',
  );
  isError(t, shed[0][1], { reason: 'overloaded' }, /waitingDials/);
});

t.test(
  'with route, hosts that keep failing do not have every waiting dial routed at each change',
  async (t) => {
    const names = Array.from({ length: 200 }, (_, index) => `down-${index}`);
    let [calls, changes] = [0, 0];
    const pool = poolOf(t, sshd, {
      hosts: [...names.map((name) => ({ name, ...down })), ...named({ good: sshd })],
      route: (to) => (calls++, to.port === echo.port && to.host === echo.host ? ['good'] : names),
      deadlines: { dialMs: NEVER_MS },
    });
    const socket = await pool.dial(echo.address);
    for (let port = 1; port <= 1000; port++) pool.dial({ host: 'localhost', port }).catch(() => {});
    pool.on('state', () => changes++);
    await until(() => changes > 2000);
    t.ok(calls < 20 * changes, `${calls} calls for ${changes} changes`);
    t.equal(await roundTrip(socket), 'hello');
  },
);

t.test('a slow route is asked in slices, between which the event loop runs', async (t) => {
  let [turn, slow] = [0, false];
  const callsInTurn = new Map();
  const route = () => {
    if (slow) {
      blockFor(2);
      callsInTurn.set(turn, (callsInTurn.get(turn) ?? 0) + 1);
    }
    return ['late'];
  };
  const relay = await relayed(t, { stallAt: 'version' });
  const pool = poolOf(t, sshd, { hosts: named({ late: relay }), route });
  const dials = Array.from({ length: 100 }, () => ask(pool));
  await nextEvent(relay, 'stall');
  const count = () => slow && setImmediate(count, turn++);
  slow = true;
  count();
  relay.resume();
  await Promise.all(dials);
  slow = false;
  t.ok(Math.max(...callsInTurn.values()) <= 20, `calls in each turn: ${[...callsInTurn.values()]}`);
});

t.test('a waiting dial follows a route that changes its mind when a host fails', async (t) => {
  const primary = await relayed(t, { stallAt: 'version' });
  const route = (_, [{ failures }]) => [failures > 0 ? 'standby' : 'primary'];
  const pool = poolOf(t, sshd, {
    hosts: named({ primary, standby: sshd }),
    route,
    deadlines: { versionMs: NEVER_MS },
  });
  await pool.ready();
  const dial = ask(pool);
  await until(() => primary.connections.length);
  primary.reset();
  t.equal(await dial, 'standby');
});

t.test(
  'route is asked once for all waiting dials to one target, after an update or a change of state',
  async (t) => {
    const late = await relayed(t, { stallAt: 'version' });
    const hosts = named({ stuck: await relayed(t, { stallAt: 'version' }), late });
    let calls = 0;
    const route = (to, [, { state }]) => (
      calls++,
      [to.port === echo.port && state === 'ready' ? 'late' : 'stuck']
    );
    const pool = poolOf(t, sshd, { hosts, route, deadlines: { versionMs: NEVER_MS } });
    for (let dials = 0; dials < 1000; dials++) pool.dial(down).catch(() => {});
    const dials = [ask(pool), ask(pool)];
    calls = 0;
    pool.update(hosts);
    late.resume();
    t.strictSame(await Promise.all(dials), ['late', 'late']);
    t.ok(calls < 20, `${calls} calls`);
  },
);

t.test('with route, a waiting dial is served by a host that update has replaced', async (t) => {
  const pool = poolOf(t, sshd, { hosts: named({ a: down }), route: () => ['a'] });
  const dials = [ask(pool), ask(pool)];
  pool.update(named({ a: sshd }));
  t.strictSame(await Promise.all(dials), ['a', 'a']);
});
