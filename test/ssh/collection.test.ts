// What the garbage collector must be able to take, and what it must not.
import t from 'tap';
import { createOnDemandPool, pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../fixtures/keys.js';
import { cut, fails, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

/** What Node keeps on a signal: its listeners, and on Node 20 a record of each `AbortSignal.any` that was ever made of it. */
const entriesOn = (signal) =>
  Object.getOwnPropertySymbols(signal).reduce((sum, key) => sum + (signal[key]?.size ?? 0), 0);

t.test("the wait for a policy's verdict on another call's key ends after a collection too", async (t) => {
  const script = runScript(
    sshd,
    `
    const { acceptsKey } = await import('./dist/ssh/reverify.js');
    const { checkDefaults, hostSettings } = await import('./dist/ssh/settings.js');
    const hostKeys = { verify: () => new Promise(() => {}) };
    const settings = hostSettings(input.host, checkDefaults({ ...login, hostKeys }));
    const key = { type: 'ssh-ed25519', blob: Buffer.from(input.key, 'base64'), host: settings.name };
    const accepts = acceptsKey(key, settings, 500);
    setImmediate(gc);
    const keepsProcessAlive = setTimeout(() => {}, 20_000);
    console.log(await accepts);
    clearTimeout(keepsProcessAlive);`,
    { host: sshd.address, key: sshd.hostKeys[0].publicKey.split(' ')[1] },
  );
  t.strictSame(await script.ended(), { code: 0, stdout: 'false\n', stderr: '' });
});

t.test('a tunnel keeps none of the credentials that an auth function gave for its login', async (t) => {
  const script = runScript(
    sshd,
    `
    const given = [];
    const auth = () => {
      const password = () => 'never asked for';
      given.push(new WeakRef(password));
      return [login.auth, { password }].flat();
    };
    const tunnel = await connect(input.host, { ...login, auth, jump: [input.host] });
    // Otherwise a host that is slow for a moment would be logged in to once more.
    const pool = createPool({ ...login, auth, hosts: [input.host], hedgeMs: ${NEVER_MS} });
    await pool.host(input.host).exec('true');
    const alive = () => given.filter((password) => password.deref()).length;
    for (let tries = 0; tries < 50 && alive() > 0; tries++) {
      await tunnel.ping();
      gc();
    }
    console.log(given.length, alive());
    await Promise.all([pool.close(), tunnel.close()]);`,
    { host: sshd.address },
  );
  t.strictSame(await script.ended(), { code: 0, stdout: '3 0\n', stderr: '' });
});

t.test("a call that meets a changed host key leaves nothing on its caller's signal", async (t) => {
  const pool = createOnDemandPool({ allowAddress: () => true });
  t.teardown(() => cut(pool));
  const { signal } = new AbortController();
  const hostKeys = pinnedHostKeys([makeKey().publicKey]);
  const host = pool.host('a', { ...sshd.options, host: sshd.address, hostKeys });
  await fails(t, host.dial(echo.address, { signal }), { reason: 'host-key-changed' });
  t.equal(entriesOn(signal), 0);
});

t.test("a probe's dial obeys a signal of the probe's own, and leaves nothing on it", async (t) => {
  const { signal } = new AbortController();
  let seen;
  const probe = async ({ dialer }) => {
    if (seen) return;
    await dialer.dial(echo.address, { signal });
    const stop = new AbortController();
    const dials = [dialer.dial(echo.address, { signal: stop.signal })];
    stop.abort('stopped');
    dials.push(dialer.dial(echo.address, { signal: stop.signal }));
    const reasons = (await Promise.allSettled(dials)).map(({ reason }) => reason);
    seen = { reasons, entries: entriesOn(signal) };
  };
  poolOf(t, sshd, { healthCheck: { probe, intervalMs: 10, timeoutMs: NEVER_MS } });
  t.strictSame(await until(() => seen), { reasons: ['stopped', 'stopped'], entries: 0 });
});
