// When carriers are tried: never faster than the backoff, and once more before the sockets are given up.
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { startRelay } from '../fixtures/relay.js';
import { NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { startEcho } from '../fixtures/targets.js';
import { nextEvent, until } from '../fixtures/waits.js';

const [sshd, echo] = [await own(t, startKeeperHost()), await own(t, startEcho())];
const backoff = { initialMs: NEVER_MS, maxMs: NEVER_MS };
t.jobs = 3;

async function scene(t, options) {
  const relay = await own(t, startRelay(sshd));
  return { relay, pool: poolOf(t, sshd, { hosts: [relay.address], backoff, ...options }) };
}

t.test('tunnels that lose their carriers in turn obey the backoff', async (t) => {
  const { relay, pool } = await scene(t, { resume: true, tunnels: { min: 2, max: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  for (let count = 0; count < 2; count++) await echoed((await pool.dial(echo.address)).on('error', () => {}));
  pool.on('pause', ({ paused }) => paused || relay.connections.at(-1).reset());
  relay.on('connection', () => relay.connections.slice(2, -1).forEach((each) => each.reset()));
  relay.reset();
  await until(() => pool.status()[0].resumes >= 2);
  await sleep(3000);
  t.ok(relay.connections.length <= 5, `${relay.connections.length} connections`);
});

t.test('a socket outlives an outage that ends after the last attempt by the backoff', async (t) => {
  const { relay, pool } = await scene(t, { resume: { forMs: 8000 } });
  const socket = await pool.dial(echo.address);
  relay.once('connection', (connection) => connection.hangUp());
  relay.reset();
  await nextEvent(pool, 'attempt');
  t.equal(await echoed(socket), 'x');
});

t.test('and one that ends while an attempt is stuck in it', async (t) => {
  const { relay, pool } = await scene(t, { resume: { forMs: 8000 } });
  const socket = await pool.dial(echo.address);
  relay.once('connection', (connection) => connection.hold());
  relay.reset();
  t.equal(await echoed(socket), 'x');
});

t.test('when the last try works, each other tunnel gets its carrier too', async (t) => {
  const { relay, pool } = await scene(t, { resume: { forMs: 8000 }, tunnels: { min: 2, max: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  const sockets = [await pool.dial(echo.address), await pool.dial(echo.address)];
  await Promise.all(sockets.map((socket) => echoed(socket)));
  relay.once('connection', (connection) => connection.hangUp());
  relay.reset();
  t.same(await Promise.all(sockets.map((socket) => echoed(socket))), ['x', 'x']);
});
