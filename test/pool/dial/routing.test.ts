import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { needs } from '../../fixtures/needs.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, named, NEVER_MS, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';
import { record, rejection } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
// A pool takes a loopback target only at one of its hosts' addresses. That host is down here, so it gets no preference.
const echo = await own(t, startEcho({ host: '127.0.0.5' }));
const [a, b, c] = await Promise.all([2, 3, 4].map((n) => own(t, startRelay(sshd, { host: `127.0.0.${n}` }))));
const hosts = named({ a, b, c });
const down = { name: 'down', host: '127.0.0.5', port: await freePort('127.0.0.5') };

/** The hosts that carry some dials, whose sockets stay open. */
async function vias(dialer, to, count = 1) {
  const names = [];
  while (names.length < count) names.push((await dialer.dial(to)).on('error', () => {}).via);
  return names;
}

async function readyPool(t, options, count = 3) {
  const pool = poolOf(t, sshd, { hosts, hedgeMs: NEVER_MS, ...options });
  await pool.ready({ count });
  return pool;
}

t.test("the host with the target's own address comes first, if it is ready", async (t) => {
  const pool = await readyPool(t, { hosts: [...hosts, down] });
  const [onB, onDown] = [
    await own(t, startEcho({ host: b.host })),
    await own(t, startEcho({ host: down.host })),
  ];
  t.strictSame(await vias(pool, onB.address, 3), ['b', 'b', 'b']);
  t.match((await vias(pool, onDown.address))[0], /^[abc]$/);
});

t.test('only the hosts that serve a target carry it, however it is spelled', needs.ipv6, async (t) => {
  const pool = await readyPool(t, {
    hosts: [
      hosts[0],
      { ...hosts[1], serves: ['LocalHost'] },
      { ...hosts[2], serves: ['localhost', '0:0:0:0:0:0:0:1'] },
      down,
    ],
  });
  t.match((await vias(pool, `localhost:${(await own(t, startEcho())).port}`, 4)).join(''), /^[bc]{4}$/);
  t.strictSame(await vias(pool, (await own(t, startEcho({ host: '::1' }))).address, 2), ['c', 'c']);
  t.equal((await pool.dial(echo.address, { hosts: ['a'] })).destroy().via, 'a', 'other targets go anywhere');
});

t.test('a target whose own hosts are down goes through no other', async (t) => {
  const pool = await readyPool(t, { hosts: [...hosts, { ...down, serves: [echo.host] }] });
  const error = await fails(t, pool.dial(echo.address, { timeoutMs: 200 }), { reason: 'no-host' });
  t.strictSame(
    error.candidates.map(({ host }) => host),
    ['down'],
  );
});

t.test("a target's refusal evicts no one", async (t) => {
  const strict = await own(t, startSshd({ config: ['AllowTcpForwarding no'] }));
  const pool = await readyPool(t, { hosts: named({ strict, a }), route: () => ['strict', 'a'] }, 2);
  const changes = record(pool, 'state');
  const closed = `127.0.0.1:${await freePort()}`;
  await fails(t, pool.dial(closed), { reason: 'target-prohibited', host: 'strict' });
  for (let i = 0; i < 10; i++) await rejection(pool.host('a').dial(closed));
  t.strictSame(
    changes.filter(({ from }) => from === 'ready'),
    [],
  );
  t.strictSame(
    pool.status().map(({ failures, sockets }) => failures + sockets),
    [0, 0],
  );
});

t.test('route sees the target and every status, and its first ready name wins', async (t) => {
  const calls = [];
  const route = (to, statuses) => {
    calls.push([to, statuses.map(({ name }) => name)]);
    return ['down', 'c', 'a'];
  };
  const pool = await readyPool(t, { hosts: [...hosts, down], route });
  t.strictSame(await vias(pool, echo.address, 2), ['c', 'c']);
  t.strictSame(calls[0], [{ host: echo.host, port: echo.port }, ['a', 'b', 'c', 'down']]);
  t.strictSame(await vias(pool.host('b'), echo.address), ['b'], 'a pinned dial does not ask');
});

t.test('a route that gives no host fails the dial at once', async (t) => {
  const pool = await readyPool(t, { route: () => [] });
  await fails(t, pool.dial(echo.address, { timeoutMs: NEVER_MS }), { reason: 'no-host' }, /route/);
});

t.test('a route that throws or gives nonsense fails only its dial', async (t) => {
  let route;
  const pool = await readyPool(t, { route: () => route() });
  route = () => {
    throw new Error('bad table');
  };
  t.match((await rejection(pool.dial(echo.address))).cause.message, /bad table/);
  route = () => 'a';
  await fails(t, pool.dial(echo.address), { reason: 'config' }, /route/);
  route = () => ['a'];
  t.strictSame(await vias(pool, echo.address), ['a']);
});

t.test('a pinned dial waits for its own host, and takes no other', async (t) => {
  const pool = await readyPool(t, { hosts: [...hosts, down] });
  const error = await fails(t, pool.host('down').dial(echo.address, { timeoutMs: 200 }), {
    reason: 'no-host',
  });
  t.strictSame(
    error.candidates.map(({ host, error }) => [host, error.code]),
    [['down', 'ECONNREFUSED']],
  );
  await fails(
    t,
    pool.host('stranger').dial(echo.address, { timeoutMs: 200 }),
    { reason: 'no-host' },
    /stranger/,
  );
});
