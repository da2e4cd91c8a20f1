// Keepalive and the dial's deadline are out of reach here, so only a race can save a dial.
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { startRaceScene } from '../../fixtures/pools.js';
import { tempDir } from '../../fixtures/processes.js';
import { fails, MiB, NEVER_MS, own } from '../../fixtures/scene.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededDigest,
  seededStream,
  startEcho,
} from '../../fixtures/targets.js';
import { nextEvent, record, until, within } from '../../fixtures/waits.js';

const { echo, relayed, ask, readyPool } = await startRaceScene(t);

t.test('dials on a silent tunnel race onto another host, and later ones avoid it', async (t) => {
  const [silent, good] = [await relayed(t), await relayed(t)];
  const pool = await readyPool(t, { silent, good }, { route: () => ['silent', 'good'] });
  t.equal(await ask(pool), 'silent');
  silent.blackHole();
  t.strictSame(await Promise.all(Array.from({ length: 20 }, () => ask(pool))), Array(20).fill('good'));
  const { up } = silent.connections[0];
  const before = up.received;
  for (let i = 0; i < 20; i++) await ask(pool);
  t.ok(up.received - before < 200, 'no later open went to the silent tunnel');
});

t.test('under a steady load no dial fails when one of two hosts goes silent', async (t) => {
  const [a, b] = [await relayed(t), await relayed(t)];
  const pool = await readyPool(t, { a, b });
  const dials = [];
  for (let i = 0; i < 100; i++) {
    dials.push(pool.dial(echo.address).then((socket) => socket.on('error', () => {}).via));
    if (i === 20) {
      // The later dials may still be on their way when the host goes silent.
      await Promise.all(dials.slice(0, 10));
      a.blackHole();
    }
    await sleep(10);
  }
  const vias = await within(Promise.all(dials), 'the dials');
  t.ok(vias.slice(0, 20).includes('a'));
  t.strictSame(vias.slice(21), Array(79).fill('b'));
});

t.test('the only tunnel goes silent: a fresh one takes over, and the host stays ready', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay });
  await ask(pool);
  const changes = record(pool, 'state');
  relay.forget();
  await Promise.all([ask(pool), ask(pool), ask(pool.host('only'))]);
  await ask(pool);
  t.strictSame([changes, relay.connections.length], [[], 2]);
});

t.test('a pinned dial races onto a fresh tunnel, and never onto another host', async (t) => {
  const [a, b] = [await relayed(t), await relayed(t)];
  const pool = await readyPool(t, { a, b });
  a.forget();
  t.equal(await ask(pool.host('a')), 'a');
});

t.test('a replaced tunnel that speaks again loses nothing, and closes with its last socket', async (t) => {
  const relay = await relayed(t);
  const target = await own(t, startEcho());
  // The upload could bring an extra tunnel before this one counts as silent, and then nothing would replace it.
  const pool = await readyPool(t, { only: relay }, { drainMs: 10, tunnels: { max: 1 } });
  const old = await pool.dial(target.address);
  relay.forget();
  seededStream(3 * MiB).pipe(old);
  const echoed = digestOf(old);
  t.equal(await roundTrip(await within(pool.dial(target.address), 'a dial')), 'hello');
  // Timers fire in order, so a drain would have ended first.
  await sleep(100);
  relay.resume();
  t.strictSame(await echoed, seededDigest(3 * MiB));
  await within(relay.connections[0].clientClosed, 'the old tunnel to close');
  await until(() => target.sockets.size === 0, 'the channel that lost the race to close');
});

t.test("keepalive ends a replaced tunnel's sockets, and does not harm the new one", async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay }, { keepalive: { intervalMs: 100, timeoutMs: 4000 } });
  const old = await pool.dial(echo.address);
  const changes = record(pool, 'state');
  relay.forget();
  const lost = fails(t, readText(old), { reason: 'lost' });
  const fresh = await pool.dial(echo.address);
  t.equal(old.destroyed, false);
  await lost;
  t.equal(await roundTrip(fresh), 'hello');
  t.strictSame(changes, []);
});

t.test('a tunnel that speaks again wins the race against a fresh one that is stuck', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { only: relay }, { deadlines: { versionMs: NEVER_MS } });
  relay.blackHole();
  const dial = ask(pool);
  await nextEvent(relay, 'connection');
  relay.connections[0].resume();
  t.equal(await dial, 'only');
  t.equal(await ask(pool), 'only', 'and it is used again');
});

t.test('a command that races runs once', async (t) => {
  const relay = await relayed(t);
  const remote = (await readyPool(t, { only: relay })).host('only');
  const file = join(tempDir(), 'runs');
  relay.forget();
  await within(remote.exec(`echo ran >> ${file}`), 'the command');
  relay.resume();
  await within(relay.connections[0].clientClosed, 'the old tunnel to close');
  t.equal((await remote.exec(`cat ${file}`)).stdout, 'ran\n');
});
