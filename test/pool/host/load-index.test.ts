import fc from 'fast-check';
import t from 'tap';
import { LoadIndex } from '../../../dist/pool/host/load-index.js';

const seeded = { seed: 1, numRuns: 2000 };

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
