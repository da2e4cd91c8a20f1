// What is only slow must not be taken for silent.
import t from 'tap';
import { deliveries } from '../../fixtures/barriers.js';
import { startRaceScene } from '../../fixtures/pools.js';
import { own } from '../../fixtures/scene.js';
import { startSynDropper } from '../../fixtures/stalls.js';
import { seededStream, startSink, startSource } from '../../fixtures/targets.js';
import { until, within } from '../../fixtures/waits.js';

const { sshd, echo, relayed, ask, readyPool } = await startRaceScene(t);

// A longer hedgeMs keeps a busy machine from looking like a silent host.
const calm = { hedgeMs: 600, route: () => ['first', 'second'] };

t.test('a slow target starts no race', async (t) => {
  const [first, slow] = [await relayed(t), await own(t, startSynDropper())];
  const pool = await readyPool(t, { first, second: sshd }, { ...calm, hedgeMs: 1150 });
  const dial = pool.dial(slow.address);
  await until(() => slow.connecting());
  // The target's next SYN comes within 3 s of the first, well before four times hedgeMs.
  await deliveries(first.connections[0].down, 2);
  t.equal(slow.connecting(), 1);
  slow.accept();
  t.strictSame([(await dial).destroy().via, first.connections.length], ['first', 1]);
});

t.test('a tunnel that goes silent while a slow target is awaited is still found', async (t) => {
  const [first, slow] = [await relayed(t), await own(t, startSynDropper())];
  const pool = await readyPool(t, { first, second: sshd }, calm);
  const dial = pool.dial(slow.address);
  await until(() => slow.connecting());
  await deliveries(first.connections[0].down, 2);
  first.blackHole();
  slow.accept();
  t.equal((await within(dial, 'the dial')).destroy().via, 'second');
});

t.test('a long round trip starts no race', async (t) => {
  const first = await relayed(t, { delayMs: 350 });
  const pool = await readyPool(t, { first, second: sshd }, { route: calm.route });
  t.strictSame([await ask(pool), first.connections.length], ['first', 1]);
});

for (const direction of ['download', 'upload']) {
  t.test(`a link that an endless ${direction} saturates starts no race`, async (t) => {
    const first = await relayed(t, { bytesPerSecond: 700_000 });
    const pool = await readyPool(t, { first, second: sshd }, { ...calm, tunnels: { max: 1 } });
    const bulk = await pool.dial(
      (await own(t, direction === 'upload' ? startSink() : startSource(Infinity))).address,
    );
    if (direction === 'upload') seededStream(Infinity).pipe(bulk);
    bulk.resume();
    const lane = first.connections[0][direction === 'upload' ? 'up' : 'down'];
    await until(() => lane.delivered > 200_000 && lane.received - lane.delivered > 50_000, 'a queue');
    const socket = await within(pool.dial(echo.address), 'the dial');
    t.strictSame([socket.destroy().via, first.connections.length], ['first', 1]);
    bulk.destroy();
  });
}
