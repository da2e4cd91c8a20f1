import fc from 'fast-check';
import t from 'tap';
import { Queue } from '../../dist/core/queue.js';

const seeded = { seed: 1, numRuns: 2000 };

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
