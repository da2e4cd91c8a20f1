import fc from 'fast-check';
import t from 'tap';
import { NAMES, play } from './history.js';

const one = fc.constantFrom;
const name = one(...NAMES);
const index = fc.nat(7);
const hosts = fc.uniqueArray(fc.record({ name, port: one(22, 22, 22, 23) }), {
  selector: (host) => host.name,
});
// Around the latency, an attempt, the hedge, the drain and the keepalive, so that events collide.
const waitMs = one(undefined, undefined, 0, 3, 4, 18, 19, 20, 99, 199, 219, 250, 399, 1000, 2500, 5200);
const step = (action, weight, fields) => ({
  weight,
  arbitrary: fc.record({ do: one(action), waitMs, ...fields }),
});

const steps = fc.array(
  fc.oneof(
    step('dial', 24, {
      pin: one(undefined, undefined, undefined, ...NAMES),
      target: one('open', 'open', 'open', 'open', 'refusing', 'slow', 'never'),
      timeoutMs: one(undefined, undefined, 5, 150, 1000),
    }),
    step('update', 6, { hosts }),
    step('reconnect', 3, { name }),
    step('abort', 4, { index }),
    step('hang up', 5, { index }),
    step('mode', 6, { name, mode: one('up', 'up', 'down', 'stuck', 'denying') }),
    step('fault', 14, { name, fault: one('silence', 'silence', 'speak', 'reset') }),
    step('sicken', 8, { name, sickness: one('well', 'forbidding', 'full', 'cramped', 'cramped', 'mute') }),
    step('fault one', 5, { name, index, fault: one('silence', 'speak', 'reset') }),
    step('write', 14, { index }),
    step('upload', 3, { index }),
    step('probe', 5, { name, mode: one('pass', 'fail', 'late') }),
    step('late probes end', 2, { index }),
    step('close', 1, { drainMs: one(0, 50, 400) }),
  ),
  { maxLength: 40, size: 'max' },
);
const setup = fc.record({
  hosts,
  waitMs,
  seed: fc.integer({ min: 1, max: 1e9 }),
  socketsPerHost: one(1, 2, 4096, 4096),
  probes: fc.boolean(),
  tunnels: one(
    { min: 1, max: 1 },
    { min: 1, max: 4 },
    { min: 1, max: 4 },
    { min: 2, max: 3 },
    { min: 3, max: 3 },
  ),
});

t.test('every dial settles once and in time, states change legally, and close leaves nothing', async (t) => {
  const seen = new Set();
  const { MODEL_SEED = 1, MODEL_RUNS = 2000 } = process.env;
  const property = fc.asyncProperty(setup, steps, (...history) => play(...history, seen));
  await fc.assert(property, {
    seed: Number(MODEL_SEED),
    numRuns: Number(MODEL_RUNS),
    includeErrorInReport: true,
  });

  const outcomes = [
    'socket',
    'aborted',
    'closed',
    'no-host',
    'overloaded',
    'target-unreachable',
    'target-prohibited',
    'timeout',
  ];
  const transitions = [
    'ready -> backoff',
    'draining -> backoff',
    'backoff -> connecting',
    'backoff -> closed',
  ];
  const missed = [
    ...outcomes.map((outcome) => `dial: ${outcome}`),
    ...transitions,
    'write: echo',
    'write: error',
    'reconnect: done',
    'reconnect: auth',
    'goes last',
    'grew past min',
    'closed an idle tunnel',
  ].filter((each) => !seen.has(each));
  t.same(missed, [], 'the histories reached every outcome');
});
