import FakeTimers from '@sinonjs/fake-timers';
import t from 'tap';
import { checkBackoff } from '../../../dist/core/time/backoff.js';
import { ExtraAttempts } from '../../../dist/pool/hosts/extra-attempts.js';

function start(t, max = 4) {
  const clock = FakeTimers.install({ toFake: ['performance'] });
  t.teardown(() => clock.uninstall());
  return { clock, attempts: new ExtraAttempts(checkBackoff({ jitter: 0 }), max) };
}

t.test('however the load comes and goes, no 30 s hold the six connections that ufw bans', async (t) => {
  const { clock, attempts } = start(t);
  const startedAt = [];
  for (; clock.now < 300_000; clock.tick(100)) {
    if (attempts.dueForLoadAt > clock.now) continue;
    attempts.started();
    startedAt.push(clock.now);
  }
  const most = Math.max(
    ...startedAt.map((from) => startedAt.filter((at) => at >= from && at < from + 30_000).length),
  );
  t.same([most, startedAt.length], [4, 40]);
  t.equal(attempts.dueAt, 0, 'tunnels.min is not held back');
});

t.test('after failures the wait grows from a minute to a quarter of an hour', async (t) => {
  const { clock, attempts } = start(t);
  for (const minutes of [1, 2, 4, 8, 15, 15]) {
    attempts.failed();
    const waitMs = attempts.dueAt - clock.now;
    t.ok(waitMs >= minutes * 48_000 && waitMs <= Math.min(900_000, minutes * 72_000), `${waitMs} ms`);
    clock.tick(waitMs);
  }
});

t.test('a tunnel that never lasts comes back ever later, and one that did at once', async (t) => {
  const { clock, attempts } = start(t);
  const waitsMs = [5, 5, 5, 60_000].map((livedMs) => {
    attempts.started();
    attempts.lost(livedMs);
    attempts.lost(livedMs);
    const waitMs = attempts.dueAt - clock.now;
    clock.tick(waitMs);
    return waitMs;
  });
  t.same([waitsMs[0], waitsMs[1], waitsMs[2] >= 48_000, waitsMs[3]], [250, 500, true, 250]);
});
