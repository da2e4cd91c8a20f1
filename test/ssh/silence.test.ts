// Sockets in use on a tunnel that falls silent. Keepalive is out of reach, so it never is what ends a wait.
import { once } from 'node:events';
import t from 'tap';
import { deliveries } from '../fixtures/barriers.js';
import { startRaceScene } from '../fixtures/pools.js';
import { fails, NEVER_MS, own } from '../fixtures/scene.js';
import { readText, roundTrip, startTarget } from '../fixtures/targets.js';
import { nextEvent, record, until, within } from '../fixtures/waits.js';

const { echo, relayed, ask, readyPool } = await startRaceScene(t);
const replacedIn = (replacedMs, intervalMs = NEVER_MS) => ({
  keepalive: { intervalMs, timeoutMs: NEVER_MS, replacedMs },
});
const LOST = { reason: 'lost', code: 'ECONNRESET', phase: 'keepalive' };

async function startTrickle(t) {
  return own(
    t,
    startTarget((socket) => {
      const timer = setInterval(() => socket.write('tick'), 60);
      socket.on('close', () => clearInterval(timer));
    }),
  );
}

t.test('a write that nothing follows gets a fresh tunnel, and replacedMs later an error', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay }, replacedIn(300));
  const [writer, idle] = [await pool.dial(echo.address), await pool.dial(echo.address)];
  const changes = record(pool, 'state');
  relay.forget();
  writer.write('query');
  await Promise.all([writer, idle].map((socket) => fails(t, readText(socket), LOST, /replacedMs/)));
  t.strictSame([await ask(pool), changes], ['only', []]);
});

t.test('with no fresh tunnel, replacedMs ends nothing', async (t) => {
  const relay = await relayed(t);
  const deadlines = { versionMs: 200, dialMs: NEVER_MS };
  const pool = await readyPool(t, { only: { ...relay } }, { ...replacedIn(1), deadlines });
  const socket = await pool.dial(echo.address);
  relay.blackHole();
  socket.write('query ');
  for (let attempts = 0; attempts < 2; attempts++) await nextEvent(pool, 'attempt');
  relay.connections[0].resume();
  t.equal(await roundTrip(socket), 'query hello');
});

t.test('a target that takes its time costs one ping, and no tunnel', async (t) => {
  const relay = await relayed(t);
  const target = await own(
    t,
    startTarget((socket) => socket.resume()),
  );
  const pool = await readyPool(t, { only: relay }, { ...replacedIn(1), hedgeMs: 700 });
  const socket = await pool.dial(target.address);
  socket.write('query');
  await deliveries(relay.connections[0].down, 1);
  [...target.sockets][0].end('answer');
  t.strictSame([await readText(socket), relay.connections.length], ['answer', 1]);
});

t.test('a dial gets past a tunnel that only receives', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay });
  const tail = (await pool.dial((await startTrickle(t)).address)).resume();
  relay.connections[0].up.hold();
  t.equal(await ask(pool), 'only');
  await t.resolves(within(once(tail, 'data'), 'more of the stream'), 'its socket goes on receiving');
  tail.destroy();
});

t.test('a write into a tunnel that only receives ends in an error', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay }, replacedIn(300, 500));
  const tail = await pool.dial((await startTrickle(t)).address);
  relay.connections[0].up.hold();
  tail.write('unheard');
  await fails(t, readText(tail), LOST);
});

t.test('a tunnel that falls silent amid an upload is replaced', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay }, { ...replacedIn(1), hedgeMs: 700 });
  const socket = await pool.dial(echo.address);
  const { up, down } = relay.connections[0];
  down.hold();
  socket.write('first');
  await until(() => echo.sockets.size > 0 && [...echo.sockets].some((target) => target.bytesRead === 5));
  up.hold();
  await new Promise((resolve) => socket.write(Buffer.alloc(100_000), resolve));
  // The last thing that happens is that bytes arrive, and not that some are written.
  down.resume();
  await nextEvent(pool, 'attempt');
  t.equal(await ask(pool), 'only');
  up.resume();
  t.equal((await readText(socket.end())).length, 100_005, 'the link was only slow, and the upload is whole');
});

t.test('a replaced tunnel that has recovered outlasts an outage of the whole link', async (t) => {
  const relay = await relayed(t);
  const deadlines = { versionMs: 700, dialMs: NEVER_MS };
  const pool = await readyPool(t, { only: { ...relay } }, { ...replacedIn(1500), deadlines });
  const socket = await pool.dial(echo.address);
  relay.connections[0].up.hold();
  const fresh = await pool.dial(echo.address);
  relay.connections[0].up.resume();
  socket.write('a');
  await once(socket, 'data');
  socket.pause();
  relay.blackHole();
  for (const stream of [socket, fresh]) stream.write('b');
  for (let attempts = 0; attempts < 3; attempts++) await nextEvent(pool, 'attempt');
  relay.connections[0].resume();
  t.equal(await roundTrip(socket.resume()), 'bhello');
  fresh.destroy();
});

t.test('a listen on a forgotten tunnel is granted on a fresh one', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay });
  relay.forget();
  const listener = await within(
    pool.host('only').listen('127.0.0.1:0', () => {}),
    'the listener',
  );
  t.ok(listener.address.port > 0);
  await until(() => relay.connections[0].isClientClosed);
});

t.test('a socket that only reads from a dead host fails once another host answers', async (t) => {
  const dead = await relayed(t);
  const pool = await readyPool(t, { dead, live: await relayed(t) }, replacedIn(300));
  const tail = await pool.host('dead').dial((await startTrickle(t)).address);
  for (let ticks = 0; ticks < 3; ticks++) await once(tail, 'data');
  dead.blackHole();
  await fails(t, readText(tail), LOST, /replacedMs/);
});
