import fc from 'fast-check';
import t from 'tap';
import { delayAfter } from '../../dist/core/time/backoff.js';
import { Queue } from '../../dist/core/queue.js';
import { LoadIndex } from '../../dist/pool/hosts/load-index.js';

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

t.test('the load index gives an allowed item of the least load', async (t) => {
  const change = fc.tuple(fc.nat(8), fc.option(fc.nat(6)), fc.nat(8));
  const agrees = fc.property(fc.array(change, { size: 'medium' }), (changes) => {
    const [index, loads] = [new LoadIndex(), new Map()];
    return changes.every(([item, load, barred]) => {
      for (const each of [index, loads]) void (load === null ? each.delete(item) : each.set(item, load));
      const found = index.least((each) => each !== barred);
      const least = Math.min(...[...loads].filter(([each]) => each !== barred).map(([, each]) => each));
      return found !== barred && (loads.get(found) ?? Infinity) === least;
    });
  });
  t.doesNotThrow(() => fc.assert(agrees, seeded));
});

t.test('the load index looks at one item, however many it holds', async (t) => {
  const index = new LoadIndex();
  for (let item = 0; item < 10_000; item++) index.set(item, item % 3);
  let looked = 0;
  t.equal(index.least(() => ++looked > 0) % 3, 0);
  t.equal(looked, 1);
});

t.test('the queue acts as an array does', async (t) => {
  const agrees = fc.property(
    fc.array(fc.constantFrom('push', 'push', 'shift', 'pop'), { size: 'medium' }),
    (calls) => {
      const [queue, array] = [new Queue(), []];
      return calls.every((call, item) => {
        const [got, wanted] = [queue[call](item), array[call](item)];
        return (call === 'push' || got === wanted) && queue.length === array.length;
      });
    },
  );
  t.doesNotThrow(() => fc.assert(agrees, seeded));
});
