// The window's controller against a simulated link, and its bookkeeping. Speed itself is shown in bench/.
import FakeTimers from '@sinonjs/fake-timers';
import fc from 'fast-check';
import t from 'tap';
import { WindowBudget } from '../../../dist/ssh/flow/window-budget.js';
import { windowCeiling } from '../../../dist/ssh/flow/window-policy.js';
import { WindowTuner } from '../../../dist/ssh/flow/window-tuner.js';
import { ReceiveWindow } from '../../../dist/ssh/flow/receive-window.js';

const MIB = 1024 * 1024;
const PACKET = 32 * 1024;
const OPENSSH_10 = 'SSH-2.0-OpenSSH_10.5';

/** An endless download over a link with one queue. Gives the last second's rate and worst ping. */
function download({ rttMs, mibPerSecond, baseRttMs = rttMs, readerMibPerSecond = Infinity, ...rest }) {
  const {
    sockets = 1,
    busy = false,
    server = OPENSSH_10,
    budget = new WindowBudget(16 * MIB, 256 * MIB),
  } = rest;
  const clock = FakeTimers.install({ toFake: ['setTimeout', 'clearTimeout', 'performance'] });
  try {
    const last = { mib: 0, pingMs: 0 };
    let [linkFreeAt, readerFreeAt] = [0, 0];
    const overLink = (bytes, arrive) => {
      linkFreeAt = Math.max(linkFreeAt, clock.now + rttMs / 2) + (1000 * bytes) / MIB / mibPerSecond;
      setTimeout(arrive, Math.ceil(linkFreeAt + rttMs / 2 - clock.now));
    };
    const ping = (replied) => {
      const sentAt = clock.now;
      overLink(0, () => {
        last.pingMs = Math.max(last.pingMs, clock.now - sentAt);
        replied(clock.now - sentAt);
      });
    };
    const arrive = (window) => {
      if (!window.received(PACKET)) throw new Error('the host was granted more than the window knows');
      tuner.received(window, PACKET);
      last.mib += PACKET / MIB;
      readerFreeAt = Math.max(readerFreeAt, clock.now) + (1000 * PACKET) / MIB / readerMibPerSecond;
      if (readerFreeAt === clock.now) window.consumed(PACKET);
      else setTimeout(() => window.consumed(PACKET), readerFreeAt - clock.now);
    };

    const tuner = new WindowTuner({ ping, baseRttMs, trafficBytes: 0 }, { sentBytes: 0 }, server, () =>
      busy ? clock.now : 0,
    );
    const windows = Array.from({ length: sockets }, () => {
      let credit = 0;
      const grant = (bytes) => {
        for (credit += bytes; credit >= PACKET; credit -= PACKET) overLink(PACKET, () => arrive(window));
      };
      const window = new ReceiveWindow(grant, budget.lease());
      grant(Math.min(2 * MIB, budget.maxBytes));
      return window;
    });
    clock.tick(rttMs * 60);
    Object.assign(last, { mib: 0, pingMs: 0 });
    clock.tick(1000);
    const spareBytes = budget.spareBytes;
    for (const window of windows) window.release();
    return { ...last, borrowedMib: (budget.spareBytes - spareBytes) / MIB, spareAfter: budget.spareBytes };
  } finally {
    clock.uninstall();
  }
}

t.test('on a long, fast link it grows to the limit, and gives the budget back', async (t) => {
  const { mib, borrowedMib, spareAfter } = download({ rttMs: 100, mibPerSecond: 1000 });
  t.ok(mib > 140, `${mib} MiB/s, where 2 MiB carry 20`);
  t.equal(borrowedMib, 14);
  t.equal(spareAfter, 256 * MIB);
});

t.test('it keeps within windowBytes, totalWindowBytes, and what an older sshd bears', async (t) => {
  const link = { rttMs: 100, mibPerSecond: 1000 };
  t.equal(download({ ...link, budget: new WindowBudget(4 * MIB, 256 * MIB) }).borrowedMib, 2);
  t.equal(download({ ...link, budget: new WindowBudget(16 * MIB, MIB) }).borrowedMib, 1);
  t.ok(download({ ...link, budget: new WindowBudget(MIB, 0) }).mib <= 10);
  t.equal(download({ ...link, server: 'SSH-2.0-OpenSSH_9.2p1 Debian-2' }).borrowedMib, 5.5);
  t.equal(windowCeiling('SSH-2.0-dropbear_2022.83'), Infinity);
});

t.test('on a slow link it shrinks, keeps the link full, and leaves a short queue', async (t) => {
  const { mib, pingMs } = download({ rttMs: 50, mibPerSecond: 12 });
  t.ok(mib > 11, `${mib} MiB/s`);
  t.ok(pingMs < 90, `a ping took ${pingMs} ms, where 2 MiB make it 167`);
});

t.test('once it has met a queue, it does not build another by doubling', async (t) => {
  const { mib, pingMs } = download({ rttMs: 50, mibPerSecond: 6 });
  t.ok(mib > 5.5 && pingMs < 95, `${mib} MiB/s, and a ping took ${pingMs} ms`);
});

t.test('it does not grow for a reader that lags', async (t) => {
  t.equal(download({ rttMs: 50, mibPerSecond: 1000, readerMibPerSecond: 5 }).borrowedMib, 0);
});

t.test('a route that has become longer is not taken for a queue for ever', async (t) => {
  for (const sockets of [1, 3]) {
    const { mib } = download({ rttMs: 100, baseRttMs: 10, mibPerSecond: 1000, sockets });
    t.ok(mib > 100, `${mib} MiB/s with ${sockets}`);
  }
});

t.test("a busy event loop's lag does not shrink it below its first size", async (t) => {
  const { mib, pingMs } = download({ rttMs: 50, mibPerSecond: 12, busy: true });
  t.ok(mib > 11 && pingMs > 140, `${pingMs} ms of data stay in flight`);
});

t.test('on a local link it grows to 4 MiB, only if this process is the limit', async (t) => {
  const link = { rttMs: 2, mibPerSecond: 300, busy: true };
  t.equal(download(link).borrowedMib, 2);
  t.ok(download({ ...link, busy: false }).borrowedMib < 0.5);
  t.equal(download({ ...link, mibPerSecond: 50 }).borrowedMib, 0);
  t.equal(download({ ...link, readerMibPerSecond: 50 }).borrowedMib, 0);
  t.equal(download({ ...link, budget: new WindowBudget(3 * MIB, 256 * MIB) }).borrowedMib, 1);
});

t.test('neither an upload nor a backlog read at once passes for that', async (t) => {
  const clock = FakeTimers.install({ toFake: ['performance'] });
  t.teardown(() => clock.uninstall());
  const sizeAfter = (bytes, ms, cause) => {
    const window = new ReceiveWindow(() => {}, new WindowBudget(16 * MIB, 256 * MIB).lease());
    const sample = { receivedBytes: 0, rttMs: 2, previousRttMs: 2, baseRttMs: 2, ...cause };
    const read = (total) => {
      for (let at = 0; at < total; at += PACKET) {
        window.received(PACKET);
        window.consumed(PACKET);
      }
    };
    window.tune(sample, Infinity);
    read(bytes);
    clock.tick(ms);
    window.tune(sample, Infinity);
    read(4 * MIB);
    return window.sizeBytes / MIB;
  };
  t.equal(sizeAfter(16 * MIB, 40, { lagging: true }), 4);
  t.equal(sizeAfter(16 * MIB, 40, { uploading: true }), 2);
  t.equal(sizeAfter(MIB, 1, { lagging: true }), 2);
});

t.test('whatever the samples, credit and unread bytes are covered by the budget', async (t) => {
  const step = fc.record({ received: fc.nat(3 * MIB), read: fc.nat(3 * MIB), rttMs: fc.nat(40) });
  const covered = fc.property(fc.array(step, { size: 'medium' }), (steps) => {
    const budget = new WindowBudget(16 * MIB, 3 * MIB);
    let [credit, unread] = [2 * MIB, 0];
    const window = new ReceiveWindow((bytes) => (credit += bytes), budget.lease());
    const held = steps.every(({ received, read, rttMs }) => {
      const arrived = Math.min(received, credit);
      window.received(arrived);
      const taken = Math.min(read, unread + arrived);
      [credit, unread] = [credit - arrived, unread + arrived - taken];
      window.consumed(taken);
      window.tune(
        {
          receivedBytes: arrived,
          rttMs,
          previousRttMs: rttMs,
          baseRttMs: 20,
          uploading: false,
          lagging: false,
        },
        Infinity,
      );
      return budget.spareBytes >= 0 && credit + unread <= 5 * MIB - budget.spareBytes;
    });
    window.release();
    return held && budget.spareBytes === 3 * MIB;
  });
  t.doesNotThrow(() => fc.assert(covered, { seed: 1, numRuns: 1000 }));
});

t.test('it grants what is read also while over half of it lies unread', async (t) => {
  const grants = [];
  const window = new ReceiveWindow((bytes) => grants.push(bytes / MIB), new WindowBudget(2 * MIB, 0).lease());
  // As a command's paused stderr would, beside its stdout.
  window.received(1.25 * MIB);
  for (let bytes = 0; bytes < 0.75 * MIB; bytes += PACKET) {
    window.received(PACKET);
    window.consumed(PACKET);
  }
  t.same(grants, [0.25, 0.25, 0.25]);
});
