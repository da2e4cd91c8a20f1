// Which host is best, by distance and load. Real round trips this short would drown in a busy machine's noise.
import t from 'tap';
import { FreeHosts } from '../../../dist/pool/host/free-hosts.js';

const hostAt = (distanceMs, load) => ({ load, tunnels: { oldest: { liveness: { distanceMs } } } });

t.test('an idle host relieves a busy one, unless it is much further away', async (t) => {
  for (const [busyMs, idleMs, relieves] of [
    [1, 20, true],
    [30, 60, true],
    [41, 82, true],
    [1, undefined, true],
    [1, 21, false],
    [30, 121, false],
  ]) {
    const [busy, idle] = [hostAt(busyMs, 100), hostAt(idleMs, 0)];
    const free = FreeHosts.of([busy, idle]);
    t.equal(free.best(() => true) === idle, relieves, `${busyMs} ms and ${idleMs} ms`);
    t.equal(
      free.best((host) => host !== busy),
      idle,
      'it serves if it is the only one',
    );
  }
});
