import FakeTimers from '@sinonjs/fake-timers';
import t from 'tap';
import { BulkMeter } from '../../../dist/ssh/flow/bulk-meter.js';

const KiB = 1024;

/** Whether steady traffic was ever reported as bulk, and whether it still counts as that after 3 s of quiet. */
function judge(kibPerSecond, delayMs, seconds = 5) {
  const clock = FakeTimers.install({ toFake: ['performance'] });
  let reported = false;
  const meter = new BulkMeter(
    { delayMs, baseRttMs: Math.min(delayMs, 50) },
    { bulk: () => (reported = true) },
  );
  for (; clock.now < seconds * 1000; clock.tick(5)) meter.add((kibPerSecond * KiB) / 200);
  clock.tick(3000);
  const after = meter.bulk;
  clock.uninstall();
  return [reported, after];
}

t.test('traffic is bulk when it keeps a queue or a long link filled', async (t) => {
  t.same(judge(300 * KiB, 1), [true, false], 'a download on a LAN');
  t.same(judge(20 * KiB, 50), [true, false], 'a download at 50 ms');
  t.same(judge(400, 2000), [true, false], 'a download that loss holds back');
  t.same(judge(5 * KiB, 1), [false, false], 'busy requests on a LAN');
  t.same(judge(KiB, 50), [false, false], 'busy requests at 50 ms');
  t.same(judge(400 * KiB, 1, 0.05), [false, false], 'one answer of 20 MiB on a LAN');
  t.same(judge(20 * KiB, 50, 0.1), [false, false], 'one answer of 2 MiB at 50 ms');
  t.same(judge(10 * KiB, 800, 0.01), [false, false], 'one of 100 KiB after a pause');
  t.same(judge(50, 60_000), [false, false], 'a trickle after a pause');
});
