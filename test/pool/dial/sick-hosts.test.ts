import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { startRaceScene } from '../../fixtures/pools.js';
import { fails, isError, named, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startCrampedSshd, startMuteHost } from '../../fixtures/sick-hosts.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startSynDropper } from '../../fixtures/stalls.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, record, rejection, until, within } from '../../fixtures/waits.js';

const { sshd, echo, relayed, ask, readyPool } = await startRaceScene(t);
const strict = await own(t, startSshd({ config: ['AllowTcpForwarding no'] }));
const closed = `127.0.0.1:${await freePort()}`;
const refusals = (server) => server.log().match(/refused local port forward/g)?.length ?? 0;
const errorOf = (pool, host) => pool.status().find(({ name }) => name === host).lastError;

/** The hosts that carry some dials, whose sockets stay open. */
async function keep(dialer, count, options?) {
  const vias = [];
  while (vias.length < count)
    vias.push((await within(dialer.dial(echo.address, options), 'a dial')).on('error', () => {}).via);
  return vias;
}

t.test('one host of four forbids forwarding: no dial fails, and it goes last', async (t) => {
  const pool = await readyPool(t, { strict, a: sshd, b: sshd, c: sshd });
  const before = refusals(strict);
  t.strictSame([...new Set(await keep(pool, 200))].sort(), ['a', 'b', 'c']);
  t.ok(refusals(strict) - before <= 3, 'it was asked only when its penalty had run out');
  isError(
    t,
    errorOf(pool, 'strict'),
    { reason: 'target-prohibited', host: 'strict' },
    /goes last for 127.*AllowTcpForwarding/,
  );
});

t.test('dials that wait for a new pool are not lost to the first host that is up', async (t) => {
  const late = await relayed(t, { stallAt: 'version' });
  const pool = poolOf(t, sshd, { hosts: named({ strict, late }), hedgeMs: 5000 });
  const before = refusals(strict);
  const dial = ask(pool);
  await until(() => refusals(strict) > before);
  late.resume();
  t.equal(await dial, 'late');
});

t.test('a refused dial waits for a host that is replacing its silent tunnel', async (t) => {
  const good = await relayed(t);
  const pool = await readyPool(t, { strict, good }, { hedgeMs: 1000 });
  const socket = (await pool.host('good').dial(echo.address)).on('error', () => {});
  good.forget();
  socket.write('query');
  await until(() => good.connections.length === 2);
  t.equal(await ask(pool), 'good');
});

t.test('a host that is down or stuck does not hold a refusal up', async (t) => {
  const hosts = named({
    good: sshd,
    down: { host: '127.0.0.1', port: await freePort() },
    stuck: await relayed(t, { stallAt: 'version' }),
  });
  const pool = poolOf(t, sshd, { hosts, hedgeMs: 50, deadlines: { versionMs: NEVER_MS, dialMs: NEVER_MS } });
  await fails(t, pool.dial(closed), { reason: 'target-unreachable', host: 'good' });
});

t.test('a refused dial waits for a host that is only full', async (t) => {
  const pool = await readyPool(t, { strict, good: sshd }, { limits: { socketsPerHost: 1 } });
  const holder = await pool.host('good').dial(echo.address);
  const before = refusals(strict);
  const dial = ask(pool);
  await until(() => refusals(strict) > before);
  await pool.host('strict').exec('true');
  holder.destroy();
  t.equal(await dial, 'good');
});

t.test('a dial asks three hosts at most, fails with the first refusal, and blames none', async (t) => {
  const hosts = { first: strict, second: strict, third: strict, good: sshd };
  const pool = await readyPool(t, hosts, { route: () => Object.keys(hosts) });
  const [before, dials] = [refusals(strict), record(pool, 'dial')];
  await fails(t, pool.dial(echo.address), { reason: 'target-prohibited', host: 'first' });
  await until(() => refusals(strict) - before === 3);
  t.strictSame([dials.length, pool.status().filter(({ lastError }) => lastError)], [1, []]);
});

t.test('a host goes last for one target only, and is still used if no other is left', async (t) => {
  const other = await own(t, startEcho());
  const picky = await own(t, startSshd({ config: [`PermitOpen ${other.address}`] }));
  const pool = await readyPool(t, { picky, good: sshd }, { route: () => ['picky', 'good'] });
  t.equal(await ask(pool), 'good');
  t.equal((await pool.dial(other.address)).destroy().via, 'picky');
  await fails(t, pool.dial(echo.address, { hosts: ['picky'] }), { reason: 'target-prohibited' });
});

t.test('an sshd that is out of descriptors fails no dial, and its error names the limit', async (t) => {
  const cramped = await own(t, startCrampedSshd());
  const pool = await readyPool(t, { cramped, good: sshd }, { tunnels: { max: 1 } });
  const vias = await keep(pool, 80);
  t.ok(vias.includes('cramped') && vias.filter((via) => via === 'good').length > 55);
  await fails(
    t,
    pool.host('cramped').dial(echo.address),
    { reason: 'target-unreachable' },
    /descriptors.*ulimit -n/,
  );
  t.notMatch((await rejection(pool.host('good').dial(closed))).message, /descriptors/);
});

t.test('Dropbear at its 1,000 channels is overloaded', async (t) => {
  const dropbear = await own(t, startSshd({ flavour: 'dropbear' }));
  const target = await own(t, startSynDropper());
  const tunnel = await tunnelTo(t, dropbear, { deadlines: { dialMs: NEVER_MS } });
  const errors = [];
  for (let i = 0; i < 1010; i++) tunnel.dial(target.address).catch((error) => errors.push(error));
  await until(() => errors.length > 0);
  isError(t, errors[0], { reason: 'overloaded', code: 'ENOBUFS', retryable: true }, /no room/);
});

t.test('a host that answers pings and no open holds up only the first dials', async (t) => {
  const mute = await own(t, startMuteHost(sshd));
  const pool = await readyPool(t, { mute, good: sshd }, { route: () => ['mute', 'good'] });
  t.strictSame(await keep(pool, 12), Array(12).fill('good'));
  t.ok(mute.opens() <= 2, `it got ${mute.opens()} opens`);
  isError(t, errorOf(pool, 'mute'), { reason: 'timeout', phase: 'channel' }, /goes last/);
});

t.test('such a host does not hold up the refusal of a target that is down', async (t) => {
  const mute = await own(t, startMuteHost(sshd));
  const pool = await readyPool(t, { good: sshd, mute }, { route: () => ['good', 'mute'], hedgeMs: 100 });
  await fails(t, pool.dial(closed), { reason: 'target-unreachable', host: 'good' });
});

t.test("a slow target's own host is still awaited after the others have refused", async (t) => {
  const slow = await own(t, startSynDropper());
  const pool = await readyPool(t, { good: sshd, strict }, { route: () => ['good', 'strict'], hedgeMs: 100 });
  const before = refusals(strict);
  const dial = pool.dial(slow.address);
  await until(() => refusals(strict) > before);
  slow.accept();
  t.equal((await within(dial, 'the dial')).destroy().via, 'good');
});

t.test('a far host gets only what the near one cannot take', async (t) => {
  const far = await relayed(t, { delayMs: 200 });
  const pool = await readyPool(t, { near: sshd, far }, { limits: { socketsPerHost: 8 } });
  // The first dial's answer comes after that of the ping which measures the distance.
  await roundTrip(await pool.host('far').dial(echo.address));
  await keep(pool.host('near'), 5);
  t.strictSame(await keep(pool, 4), ['near', 'near', 'near', 'far']);
});

t.test('hosts limits a dial to those hosts, also in a race', async (t) => {
  const [a, b] = [await relayed(t), await relayed(t)];
  const pool = await readyPool(t, { a, b, c: sshd });
  t.strictSame([...new Set(await keep(pool, 6, { hosts: ['a', 'b', 'unknown'] }))].sort(), ['a', 'b']);
  a.blackHole();
  t.strictSame(await keep(pool, 4, { hosts: ['a', 'b'] }), Array(4).fill('b'));
  for (const hosts of [[], ['unknown']])
    await fails(t, pool.dial(echo.address, { hosts }), { reason: 'no-host', retryable: false }, /hosts \[/);
  for (const hosts of ['a', [7]])
    await fails(t, pool.dial(echo.address, { hosts }), { reason: 'config' }, /hosts/);
  await fails(t, pool.host('b').dial(echo.address, { hosts: ['b'] }), { reason: 'config' }, /hosts/);
});

t.test('hosts narrows serves and route, and never widens them', async (t) => {
  const [a, b, c] = named({ a: sshd, b: sshd, c: sshd });
  const serves = [echo.host];
  const pools = [
    poolOf(t, sshd, { hosts: [a, { ...b, serves }, { ...c, serves }] }),
    poolOf(t, sshd, { hosts: [a, b, c], route: () => ['b', 'c'] }),
  ];
  for (const pool of pools) {
    t.strictSame(await keep(pool, 2, { hosts: ['a', 'c'] }), ['c', 'c']);
    await fails(t, pool.dial(echo.address, { hosts: ['a'] }), { reason: 'no-host' });
  }
});

t.test('three sick hosts do not use up the tries of every dial', async (t) => {
  const pool = await readyPool(t, { x: strict, y: strict, z: strict, good: sshd });
  await keep(pool.host('good'), 1);
  t.strictSame(await keep(pool, 5), Array(5).fill('good'));
});

t.test('nor do three that route names first, after one dial has failed', async (t) => {
  const hosts = { x: strict, y: strict, z: strict, good: sshd };
  const pool = await readyPool(t, hosts, { route: () => Object.keys(hosts) });
  await rejection(pool.dial(echo.address));
  for (let dials = 0; dials < 5; dials++) t.equal(await ask(pool), 'good');
});

t.test('a host that is known to refuse does not keep a dial from riding out an outage', async (t) => {
  const good = await relayed(t);
  const pool = await readyPool(t, { strict, good }, { route: () => ['strict', 'good'] });
  await ask(pool);
  good.link.stallAt = 'version';
  good.reset();
  await nextEvent(good, 'stall');
  const before = refusals(strict);
  const dial = ask(pool);
  await until(() => refusals(strict) > before);
  await pool.host('strict').exec('true');
  good.resume();
  t.equal(await dial, 'good');
});

t.test('refused dials that wait for a full host count against waitingDials', async (t) => {
  const pool = await readyPool(t, { strict, good: sshd }, { limits: { socketsPerHost: 1, waitingDials: 1 } });
  await keep(pool.host('good'), 1);
  const before = refusals(strict);
  pool.dial(echo.address).catch(() => {});
  await until(() => refusals(strict) > before);
  // Its answer follows the refusal. A command would take the one place in the queue.
  await rejection(pool.host('strict').listen('127.0.0.1:0', () => {}));
  await fails(t, pool.dial(echo.address), { reason: 'target-prohibited' });
});

t.test('a host that is known to answer no open is not awaited for a target that is down', async (t) => {
  const mute = await own(t, startMuteHost(sshd));
  const pool = await readyPool(t, { mute, good: sshd }, { route: () => ['mute', 'good'], hedgeMs: 100 });
  await ask(pool);
  await fails(t, pool.dial(closed), { reason: 'target-unreachable', host: 'good' });
});
