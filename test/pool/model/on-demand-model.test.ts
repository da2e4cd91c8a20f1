import fc from 'fast-check';
import t from 'tap';
import { KEYS, playTenants } from './tenant-history.js';

const one = fc.constantFrom;
const key = one(...KEYS);
const index = fc.nat(7);
// Around the latency, an attempt, the backoff, the drain, idleMs and the wait after a refusal, so that events collide.
const waitMs = one(undefined, undefined, 0, 3, 18, 19, 20, 25, 49, 250, 399, 1499, 1525, 2500, 5020);
const step = (action, weight, fields) => ({
  weight,
  arbitrary: fc.record({ do: one(action), waitMs, ...fields }),
});

const steps = fc.array(
  fc.oneof(
    step('dial', 24, {
      key,
      port: one(22, 22, 22, 22, 22, 23),
      password: one('one', 'one', 'one', 'one', 'one', 'two'),
      target: one('open', 'open', 'open', 'open', 'refusing', 'slow', 'never'),
      timeoutMs: one(undefined, undefined, 5, 150, 1000),
    }),
    step('abort', 4, { index }),
    step('hang up', 12, { index }),
    step('evict', 3, { key, drainMs: one(0, 50, undefined) }),
    step('mode', 5, { key, mode: one('up', 'down', 'stuck', 'denying', 'denying') }),
    step('fault', 4, { key, fault: one('silence', 'speak', 'reset') }),
  ),
  { maxLength: 40, size: 'max' },
);
const setup = fc.record({
  seed: fc.integer({ min: 1, max: 1e9 }),
  maxHosts: one(1, 2, 3, 4),
  minTunnels: one(1, 1, 2),
  rests: fc.boolean(),
});

t.test("never more than maxHosts, never another key's tunnel, and nothing left of a tenant", async (t) => {
  const seen = new Set();
  const { MODEL_SEED = 1, MODEL_RUNS = 600 } = process.env;
  await fc.assert(
    fc.asyncProperty(setup, steps, (...history) => playTenants(...history, seen)),
    { seed: Number(MODEL_SEED), numRuns: Number(MODEL_RUNS), includeErrorInReport: true },
  );
  const outcomes = ['socket', 'aborted', 'closed', 'auth', 'unreachable', 'timeout', 'target-unreachable'];
  const wanted = [
    ...outcomes.map((outcome) => `dial: ${outcome}`),
    'no place',
    'evicted',
    'tried again after a refusal',
  ];
  t.same(
    wanted.filter((each) => !seen.has(each)),
    [],
    'the histories reached every outcome',
  );
});
