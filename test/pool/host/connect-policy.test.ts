import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { checkBackoff } from '../../../dist/core/time/backoff.js';
import { afterExtraFailure, planAttempt } from '../../../dist/pool/host/connect-policy.js';

const backoff = checkBackoff({ jitter: 0 });
const quiet = { needsReplacement: false, full: false, bulk: false, loginNeededPerson: false };
const [silent, bulk] = [
  { ...quiet, needsReplacement: true },
  { ...quiet, bulk: true },
];
/** All failures are at time 1,000. */
const failed = (count, reason, awaited = false) => ({
  failures: { count, at: 1000, random: 0, awaited, cause: reason && new TunnelError(reason, 'failed') },
});
const mended = (reason) => ({ failures: { ...failed(20, reason).failures, mended: true } });
const extra = (count) => ({ extraFailures: { count, at: 1000, random: 0.5, lost: false } });
const mute = { unresponsive: true, loggedInAt: [1, 2, 3, 4, 5] };

function plan({ min = 1, max = 4, ...host }) {
  const next = planAttempt(
    { tunnels: [], paused: [], ...host, past: { startedAt: [], ...host } },
    { backoff, tunnels: { min, max } },
  );
  return next && [next.reason, next.at];
}

const TABLE = {
  'a new host': [{}, ['first', 0]],
  'a host that has all it needs': [{ tunnels: [quiet] }, undefined],
  'an outage': [failed(3, 'unreachable'), ['first', 2000]],
  'a long one': [failed(20, 'unreachable'), ['first', 31_000]],
  'one that a dial waits out': [failed(20, 'unreachable', true), ['first', 8000]],
  'a refused login': [failed(1, 'auth'), ['first', 6000]],
  'no dial hurries a refusal': [failed(20, 'auth', true), ['first', 31_000]],
  'nor a failed probe': [failed(20, 'unhealthy', true), ['first', 31_000]],
  'a corrected key': [{ ...failed(20, 'auth'), corrected: true }, ['first', 0]],
  'reconnect in an outage': [{ ...failed(20, 'auth'), mustReconnect: true }, ['first', 0]],
  'reconnect beside a tunnel': [{ tunnels: [quiet], mustReconnect: true }, ['reconnect', 0]],
  'a tunnel that falls silent': [{ tunnels: [silent] }, ['replacement', 0]],
  'and soon after it the next': [{ tunnels: [silent], ...failed(2) }, ['replacement', 1500]],
  'a fifth login that answers no dial': [
    { tunnels: [silent], ...failed(1), ...mute },
    ['replacement', 30_501],
  ],
  'holds tunnels.min up too': [{ tunnels: [quiet], min: 2, ...failed(1), ...mute }, ['minimum', 30_501]],
  'but not the first replacement': [{ tunnels: [silent], ...mute }, ['replacement', 0]],
  'a paused tunnel': [{ tunnels: [quiet], min: 2, paused: [100_000] }, ['carrier', 0]],
  'in a long outage': [
    { paused: [100_000], ...failed(20, 'unreachable'), demand: 'unwanted' },
    ['carrier', 8000],
  ],
  'just before its time is up': [
    { paused: [5000], ...failed(20, 'unreachable'), startedAt: [900] },
    ['carrier', 5000],
  ],
  'but only once': [{ paused: [500], ...failed(20, 'unreachable'), startedAt: [900] }, ['carrier', 8000]],
  'of a host that drains': [{ paused: [100_000], draining: true }, ['carrier', 0]],
  'which wants nothing else': [{ draining: true }, undefined],
  'on demand, with no call': [{ ...failed(1, 'unreachable'), demand: 'unwanted' }, undefined],
  'on demand, with only sockets': [{ tunnels: [silent], demand: 'unwanted' }, ['replacement', 0]],
  'on demand, after a refusal': [{ ...failed(20, 'auth'), demand: 'wanted' }, ['first', 6000]],
  'which a check has passed since': [{ ...mended('auth'), demand: 'wanted' }, ['first', 1000]],
  'but that needs a call': [{ ...mended('auth'), demand: 'unwanted' }, undefined],
  'and lifts no limit on logins': [{ ...mended('lost'), ...mute, demand: 'wanted' }, ['first', 30_501]],
  'on demand, after a wrong pin': [{ ...failed(1, 'host-key-changed'), demand: 'wanted' }, ['first', 1250]],
  'fewer than min': [{ tunnels: [quiet, silent], min: 2, startedAt: [1, 2, 3, 4] }, ['minimum', 0]],
  'after an extra was turned away': [{ tunnels: [quiet], min: 2, ...extra(3) }, ['minimum', 61_000]],
  'which holds up no replacement': [{ tunnels: [silent], min: 2, ...extra(3) }, ['replacement', 0]],
  'all are busy': [{ tunnels: [bulk, { ...quiet, full: true }] }, ['load', 0]],
  'after four attempts': [{ tunnels: [bulk], startedAt: [1, 2, 3, 4] }, ['load', 30_501]],
  'at max': [{ tunnels: [bulk], max: 1 }, undefined],
  'a login that needs a person': [{ tunnels: [{ ...bulk, loginNeededPerson: true }] }, undefined],
};

t.test('the next attempt, and its time', async (t) => {
  for (const [name, [host, expected]] of Object.entries(TABLE)) t.strictSame(plan(host), expected, name);
});

/** Each entry is how long a further tunnel lasted, or nothing if it was turned away. */
function waitsAfter(outcomes) {
  let [extraFailures, at] = [undefined, 0];
  return outcomes.map((livedMs) => {
    extraFailures = afterExtraFailure(extraFailures, { at, random: 0.5, livedMs }, backoff);
    const [, dueAt] = plan({ tunnels: [quiet], min: 2, extraFailures });
    const waitMs = dueAt - at;
    at = dueAt;
    return waitMs;
  });
}

t.test(
  'after refusals the wait for a further tunnel grows from a minute to a quarter of an hour',
  async (t) => {
    t.strictSame(
      waitsAfter(Array(6).fill(undefined)).map((ms) => ms / 60_000),
      [1, 2, 4, 8, 15, 15],
    );
  },
);

t.test('one that never lasts comes back ever later, and one that did at once', async (t) => {
  t.strictSame(waitsAfter([5, 5, 5, 60_000]), [250, 500, 60_000, 250]);
});
