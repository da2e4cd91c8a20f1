import FakeTimers from '@sinonjs/fake-timers';
import t from 'tap';
import { insecureAcceptAnyHostKey } from 'tunnelpool';
import { Pool } from '../../../dist/pool/pool.js';
import { makeKey } from '../../fixtures/keys.js';
import { startRelay } from '../../fixtures/relay.js';
import { isError, named, NEVER_MS, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, within } from '../../fixtures/waits.js';
import { PORTS, World } from '../model/world.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const forEver = { backoff: { initialMs: NEVER_MS, maxMs: NEVER_MS } };
const wrongKey = { privateKey: makeKey().privateKey };

/** Minutes of outage, in fake time. Gives the gaps between the attempts at host `a` while a dial waits. */
async function gapsWhileWaiting({ mode = 'down', dial = {}, ...options }) {
  const clock = FakeTimers.install({
    toFake: ['setTimeout', 'clearTimeout', 'setImmediate', 'clearImmediate', 'Date', 'performance'],
  });
  try {
    const world = new World();
    world.modes.set('a', mode).set('b', 'down');
    const login = { username: 'user', auth: { password: 'unused' }, hostKeys: insecureAcceptAnyHostKey() };
    const pool = new Pool({ hosts: ['a', 'b'], ...login, ...options }, world.openTunnel);
    await clock.tickAsync(120_000);
    const times = [Date.now()];
    pool.on('attempt', ({ host }) => host === 'a' && times.push(Date.now()));
    pool.dial({ host: 'target', port: PORTS.open }, { timeoutMs: NEVER_MS, ...dial }).catch(() => {});
    await clock.tickAsync(100_000);
    await Promise.all([pool.close(), clock.tickAsync(100)]);
    return times.slice(1).map((time, index) => time - times[index]);
  } finally {
    clock.uninstall();
  }
}

t.test('while a dial has nowhere else to go, an unreachable host is tried every 6 to 7 s', async (t) => {
  for (const backoff of [undefined, { jitter: 0.5, resetAfterMs: 1000 }]) {
    const [first, ...rest] = await gapsWhileWaiting({ backoff });
    t.ok(first < 7100 && rest.length > 10 && rest.every((ms) => ms > 6000 && ms < 7100), `${first},${rest}`);
  }
});

t.test(
  "it is not hurried under the caller's own backoff, after a refusal, or for another host's dial",
  async (t) => {
    for (const setup of [{ backoff: { maxMs: 30_000 } }, { mode: 'denying' }, { dial: { hosts: ['b'] } }]) {
      const [, ...gaps] = await gapsWhileWaiting(setup);
      t.ok(gaps.length > 0 && gaps.every((ms) => ms > 20_000), `${JSON.stringify(setup)}: ${gaps}`);
    }
  },
);

t.test('a corrected key is tried at once, and the same key again is not', async (t) => {
  const [host] = named({ a: sshd });
  const pool = poolOf(t, sshd, { hosts: [{ ...host, auth: wrongKey }], ...forEver });
  await nextEvent(pool, 'state', { to: 'backoff' });
  const [{ retryAt }] = pool.status();
  pool.update([{ ...host, auth: [{ privateKey: Buffer.from(wrongKey.privateKey), passphrase: undefined }] }]);
  t.strictSame(pool.status()[0].retryAt, retryAt);
  pool.update([{ ...host, auth: sshd.options.auth }]);
  t.equal(await roundTrip(await within(pool.dial(echo.address), 'the dial')), 'hello');
});

t.test("so is one that comes during the old key's attempt, or for a jump host", async (t) => {
  const relay = await own(t, startRelay(sshd, { stallAt: 'version' }));
  const hostWith = (auth) => ({ ...named({ a: sshd })[0], jump: [{ host: relay.address, auth }] });
  const pool = poolOf(t, sshd, { hosts: [hostWith(wrongKey)], ...forEver });
  const dial = pool.dial(echo.address);
  await nextEvent(relay, 'stall');
  pool.update([hostWith(sshd.options.auth)]);
  relay.resume();
  t.equal(await roundTrip(await within(dial, 'the dial')), 'hello');
});

const reset = () => Object.assign(new Error('read ECONNRESET'), { code: 'ECONNRESET' });
const THROWN = [
  [reset(), true],
  [new TypeError('fetch failed', { cause: reset() }), true],
  [Object.assign(new Error('throttled'), { retryable: true }), true],
  [new Error('no such secret'), false],
  [Object.assign(new Error('no file'), { code: 'ENOENT' }), false],
];

t.test(
  'a failure of the network in auth or in a policy is an outage, and any other throw a refusal',
  async (t) => {
    const server = await own(t, startSshd({ password: 'secret' }));
    const { auth, hostKeys } = server.options;
    const places = {
      auth: (fail) => ({ auth: () => (fail(), auth) }),
      password: (fail) => ({ auth: { password: () => (fail(), 'secret') } }),
      verify: (fail) => ({ hostKeys: { verify: (...args) => (fail(), hostKeys.verify(...args)) } }),
      keyTypes: (fail) => ({ hostKeys: { ...hostKeys, keyTypes: () => (fail(), []) } }),
    };
    for (const [place, optionsWith] of Object.entries(places)) {
      for (const [thrown, retryable] of THROWN) {
        let calls = 0;
        const pool = poolOf(
          t,
          server,
          optionsWith(() => {
            if (calls++ === 0) throw thrown;
          }),
        );
        const outcome = pool.dial(echo.address).then(roundTrip, (error) => error.reason);
        const { error, retryInMs } = await nextEvent(pool, 'state', { to: 'backoff' });
        isError(t, error, { retryable, cause: thrown });
        t.strictSame(
          [await outcome, retryInMs < 5000],
          [retryable ? 'hello' : 'no-host', retryable],
          `${place}: ${thrown}`,
        );
        await pool.close();
      }
    }
  },
);
