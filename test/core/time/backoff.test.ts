import fc from 'fast-check';
import t from 'tap';
import { delayAfter } from '../../../dist/core/time/backoff.js';

const seeded = { seed: 1, numRuns: 2000 };
const policy = { initialMs: 250, maxMs: 30_000, factor: 2, jitter: 0.2 };

t.test('backoff doubles up to its cap, within its jitter, and waits 5 s after a refusal', async (t) => {
  const middle = [1, 2, 3, 7, 8, 5000].map((failures) => delayAfter(failures, false, policy, 0.5));
  t.same(middle, [250, 500, 1000, 16_000, 30_000, 30_000]);
  t.same([delayAfter(1, false, policy, 0), delayAfter(1, false, policy, 0.9999)], [200, 300]);
  const random = fc.double({ min: 0, max: 1, maxExcluded: true, noNaN: true });
  const bounded = fc.property(
    fc.integer({ min: 1, max: 1e6 }),
    fc.boolean(),
    random,
    (failures, refused, r) => {
      const ms = delayAfter(failures, refused, policy, r);
      return ms >= (refused ? 5000 : 200) && ms <= 30_000;
    },
  );
  t.doesNotThrow(() => fc.assert(bounded, seeded));
});
