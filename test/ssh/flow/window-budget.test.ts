// What the windows of many sockets may claim together.
import FakeTimers from '@sinonjs/fake-timers';
import fc from 'fast-check';
import { connect } from 'node:net';
import t from 'tap';
import { WindowBudget, WindowLease } from '../../../dist/ssh/flow/window-budget.js';
import { countersOf } from '../../../dist/pool/counters.js';
import { freePort } from '../../fixtures/listen.js';
import { MiB, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { digestOf, seededDigest, seededStream, startSource, startTarget } from '../../fixtures/targets.js';
import { rejection, until } from '../../fixtures/waits.js';

const KiB = 1024;
const sshd = await own(t, startSshd());

function fakeClock(t) {
  const clock = FakeTimers.install({ toFake: ['performance'] });
  t.teardown(() => clock.uninstall());
  return clock;
}

function grow(lease, wantedBytes = 16 * MiB) {
  lease.use();
  const bytes = lease.afford(wantedBytes);
  lease.cover(bytes);
  return bytes;
}

t.test('the first sockets open with 2 MiB, later ones with less, and 600 with under 300 MiB', async (t) => {
  const budget = new WindowBudget(16 * MiB, 256 * MiB);
  const leases = Array.from({ length: 600 }, () => budget.lease());
  const sizes = leases.map(({ openingBytes }) => openingBytes);
  t.same([sizes[0], sizes[39], sizes[599]], [2 * MiB, 2 * MiB, 256 * KiB]);
  t.ok(sizes.reduce((a, b) => a + b) <= 128 * MiB + 600 * 256 * KiB);
  t.equal(grow(leases[599]), 16 * MiB, 'a small one grows as any other');
  for (const lease of [...leases, ...leases]) lease.release();
  t.same([budget.lease().openingBytes, budget.spareBytes], [2 * MiB, 256 * MiB]);
});

t.test("an idle socket's grown window starves no other, and a stalled reader's still counts", async (t) => {
  const clock = fakeClock(t);
  const budget = new WindowBudget(16 * MiB, 14 * MiB);
  const [first, second] = [budget.lease(), budget.lease()];
  t.same([grow(first), grow(second)], [16 * MiB, 2 * MiB]);
  first.unreadBytes = MiB;
  clock.tick(2000);
  t.equal(grow(second), 2 * MiB);
  first.unreadBytes = 0;
  clock.tick(2000);
  t.equal(grow(second), 12.5 * MiB);
  t.equal(grow(first), 5.5 * MiB, 'once it resumes, it shrinks to what is left');
});

t.test(
  "a tenant's stalled readers hold a quarter of the budget at most, and give all of it back",
  async (t) => {
    const whole = new WindowBudget(16 * MiB, 256 * MiB);
    const [hoarder, other] = [whole.share(), whole.share()];
    const stalled = Array.from({ length: 600 }, () => hoarder.lease());
    for (const lease of stalled) lease.unreadBytes = grow(lease);
    t.equal(whole.spareBytes, 192 * MiB);
    t.ok(whole.openingSpareBytes >= 96 * MiB);
    const fresh = other.lease();
    t.same([fresh.openingBytes, grow(fresh)], [2 * MiB, 16 * MiB]);
    for (const lease of [...stalled, fresh]) lease.release();
    t.same([whole.spareBytes, whole.openingSpareBytes, whole.active.size], [256 * MiB, 128 * MiB, 0]);
  },
);

t.test('all tenants together stay within the one budget', async (t) => {
  const whole = new WindowBudget(16 * MiB, 256 * MiB);
  const leases = Array.from({ length: 600 }, () => whole.share().lease());
  for (const lease of leases) lease.unreadBytes = grow(lease);
  const heldBytes = leases.reduce((sum, { unreadBytes }) => sum + unreadBytes, 0);
  t.ok(heldBytes <= (128 + 256) * MiB + 600 * 256 * KiB, `${heldBytes / MiB} MiB are held`);
});

t.test('whatever the sockets do, their windows stay within the formula of the docs', async (t) => {
  const clock = fakeClock(t);
  const step = fc.record({
    do: fc.constantFrom('open', 'open', 'grow', 'grow', 'wait', 'close'),
    index: fc.nat(),
  });
  const bounded = fc.property(fc.array(step, { maxLength: 600, size: 'max' }), (steps) => {
    const budget = new WindowBudget(16 * MiB, 8 * MiB);
    const windows = new Map();
    return steps.every(({ do: action, index }) => {
      const lease = action === 'open' ? budget.lease() : [...windows.keys()][index % windows.size];
      if (action === 'open') windows.set(lease, lease.openingBytes);
      if (action === 'grow' && lease) windows.set(lease, grow(lease));
      if (action === 'wait') clock.tick(1500);
      if (action === 'close' && windows.delete(lease)) lease.release();
      const held = [...windows.values()].reduce((a, b) => a + b, 0);
      const opened = [...windows.keys()].reduce((sum, { openingBytes }) => sum + openingBytes, 0);
      return opened <= 128 * MiB + windows.size * 256 * KiB && held - opened <= 4 * 8 * MiB;
    });
  });
  t.doesNotThrow(() => fc.assert(bounded, { seed: 1, numRuns: 100 }));
});

t.test('answers that have ended and are unread still count, until they are read or dropped', async (t) => {
  const [leases, { end }] = [[], WindowLease.prototype];
  WindowLease.prototype.end = function (holder) {
    if (!this.ended) leases.push(this);
    end.call(this, holder);
  };
  t.teardown(() => (WindowLease.prototype.end = end));
  const pool = poolOf(t, sshd);
  const source = await own(t, startSource(1.5 * MiB));
  const sockets = await Promise.all([1, 2].map(() => pool.dial(source.address)));
  await until(() => leases.length === 2, 'both ends');
  const heldMib = () => 128 - leases[0].budget.openingSpareBytes / MiB;
  t.ok(heldMib() > 2.2, `${heldMib()} MiB are held`);
  t.same(await digestOf(sockets[0]), seededDigest(1.5 * MiB));
  t.ok(heldMib() > 1.1 && heldMib() <= 1.25);
  sockets[1].destroy();
  t.equal(heldMib(), 0);
});

t.test('windowBytes holds from the first byte, for a dial and for an accepted socket', async (t) => {
  const pool = poolOf(t, sshd, { limits: { windowBytes: 64 * KiB } });
  const host = pool.host(sshd.address);
  const sent = [];
  const send = (socket) => sent.push(new Promise((done) => socket.end(Buffer.alloc(MiB / 2), done)));
  const unread = [await pool.dial((await own(t, startTarget(send))).address)];
  const { address } = await host.listen('127.0.0.1:0', (socket) => unread.push(socket));
  send(connect(address).resume());
  await until(() => unread.length === 2 && countersOf(pool).bytesRead >= 2 * 64 * KiB);
  await Promise.all(sent);
  // A command's round trips give the host the time to send whatever it may.
  await host.exec('true');
  // Each stream takes one packet out of its window, to have something to offer.
  t.ok(countersOf(pool).bytesRead <= 2 * (64 + 64) * KiB, `${countersOf(pool).bytesRead} bytes arrived`);
  for (const socket of unread) t.equal((await digestOf(socket)).bytes, MiB / 2);
});

t.test(
  'a socket that opens small beside many carries a download whole, and failed dials keep no window',
  async (t) => {
    const pool = poolOf(t, sshd, { tunnels: { max: 1 } });
    const closed = `127.0.0.1:${await freePort()}`;
    await Promise.all(Array.from({ length: 200 }, () => rejection(pool.dial(closed))));
    const eager = await own(
      t,
      startTarget((socket) => seededStream(4 * MiB).pipe(socket)),
    );
    const first = await pool.dial(eager.address);
    await until(() => countersOf(pool).bytesRead >= 2 * MiB, 'a full window');
    first.destroy();

    const quiet = await own(
      t,
      startTarget((socket) => socket.resume()),
    );
    await Promise.all(Array.from({ length: 300 }, () => pool.dial(quiet.address)));
    const source = await own(t, startSource(8 * MiB));
    t.same(await digestOf(await pool.dial(source.address)), seededDigest(8 * MiB));
  },
);
