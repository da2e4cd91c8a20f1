// A call is carried only by a tunnel that its own credential opened and its own policy accepts.
import { once } from 'node:events';
import net from 'node:net';
import t from 'tap';
import { createOnDemandPool, pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../fixtures/keys.js';
import { startRelay } from '../fixtures/relay.js';
import { cut, fails, isError, named, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText, roundTrip, startEcho, startTarget } from '../fixtures/targets.js';
import { record, until, within } from '../fixtures/waits.js';

const secondKey = makeKey();
const sshd = await own(t, startSshd({ authorizedKeys: [secondKey.publicKey] }));
const rekeyed = await own(t, startSshd({ hostKeys: [makeKey()] }));
const echo = await own(t, startEcho());
const pinOf = (server) => pinnedHostKeys(server.hostKeys.map(({ publicKey }) => publicKey));
const CHANGED = { reason: 'host-key-changed' };
const ask = async (dialer) => roundTrip(await dialer.dial(echo.address));
const ignore = () => {};
t.jobs = 4;

/** A relay that can be pointed at another server, and a target that no refused call may reach. */
async function scene(t) {
  const backend = { host: sshd.host, port: sshd.port };
  const reached = [];
  const secret = await own(
    t,
    startTarget((socket) => reached.push(socket.destroy())),
  );
  return { backend, reached, secret: secret.address, relay: await own(t, startRelay(backend)) };
}

function tenantOf(t, relay, options) {
  const pool = createOnDemandPool({ idleMs: NEVER_MS, allowAddress: () => true, ...options });
  t.teardown(() => cut(pool));
  return { pool, using: (change) => pool.host('a', { ...sshd.options, host: relay.address, ...change }) };
}

t.test('on demand, a call whose pin refuses the host sends it nothing, and disturbs no other', async (t) => {
  const { relay, reached, secret } = await scene(t);
  const { using } = tenantOf(t, relay, { drainMs: 0 });
  const kept = await using({ hostKeys: pinOf(sshd) }).dial(echo.address);
  const wrong = using({ hostKeys: pinOf(rekeyed) });
  const error = await fails(t, wrong.dial(secret), CHANGED);
  await fails(t, wrong.exec('true'), CHANGED);
  await fails(t, wrong.listen('127.0.0.1:0', ignore), CHANGED);
  t.same([reached, error.hostKey.host], [[], 'a']);
  const connections = relay.connections.length;
  t.same([await roundTrip(kept), await ask(using({ hostKeys: pinOf(sshd) }))], ['hello', 'hello']);
  t.equal(relay.connections.length, connections, 'an equal pin shares the tunnel');
});

t.test("nor does one whose jump host's pin does", async (t) => {
  const { relay, reached, secret } = await scene(t);
  const { using } = tenantOf(t, relay);
  const through = (hostKeys) => using({ jump: [{ host: sshd.address, hostKeys }] });
  await ask(through(pinOf(sshd)));
  await fails(t, through(pinOf(rekeyed)).dial(secret), CHANGED, /jump host/);
  t.same(reached, []);
});

t.test('on demand, the pin of a host that has a new key gets a new tunnel', async (t) => {
  const { relay, backend } = await scene(t);
  const { using } = tenantOf(t, relay);
  await ask(using({ hostKeys: pinOf(sshd) }));
  backend.port = rekeyed.port;
  for (let count = 0; count < 3; count++) {
    const { stdout } = await using({ hostKeys: pinOf(rekeyed) }).exec('echo $SSH_CONNECTION');
    t.equal(Number(stdout.split(' ')[3]), rekeyed.port);
  }
  t.equal(relay.connections.length, 2);
});

t.test('calls that wait together are each judged by their own pin', async (t) => {
  for (const order of [
    [sshd, rekeyed],
    [rekeyed, sshd],
    [rekeyed, sshd, rekeyed, rekeyed, sshd],
  ]) {
    const { using } = tenantOf(t, (await scene(t)).relay);
    const outcomes = order.map((server) =>
      ask(using({ hostKeys: pinOf(server) })).catch(({ reason }) => reason),
    );
    t.same(
      await Promise.all(outcomes),
      order.map((server) => (server === sshd ? 'hello' : CHANGED.reason)),
    );
  }
});

t.test("evict fails a call whose policy is still judging the key that another's refused", async (t) => {
  const { pool, using } = tenantOf(t, (await scene(t)).relay);
  let asked = false;
  const undecided = { verify: () => new Promise(() => (asked = true)) };
  const refused = fails(t, ask(using({ hostKeys: pinOf(rekeyed) })), CHANGED);
  const judging = using({ hostKeys: undecided }).dial(echo.address, { timeoutMs: NEVER_MS });
  const evicted = fails(t, judging, { reason: 'closed' }, /evicted/);
  await Promise.all([refused, until(() => asked)]);
  await within(Promise.all([pool.evict('a'), evicted]), 'the call to fail');
});

t.test("a listener comes back by its own pin, whatever a later call's says", async (t) => {
  const { relay } = await scene(t);
  const { pool, using } = tenantOf(t, relay);
  await using().listen('127.0.0.1:0', ignore);
  await fails(t, ask(using({ hostKeys: pinOf(rekeyed) })), CHANGED);
  const attempt = once(pool, 'attempt');
  relay.connections[0].reset();
  t.equal((await attempt)[0].error, undefined);
});

t.test("the tunnel that every call's pin refuses closes after idleMs", async (t) => {
  const { relay, backend } = await scene(t);
  const { using } = tenantOf(t, relay, { idleMs: 500 });
  const kept = await using().dial(echo.address);
  backend.port = rekeyed.port;
  const busy = await using({ hostKeys: pinOf(rekeyed) }).dial(echo.address);
  kept.destroy();
  await until(
    async () => (await ask(using({ hostKeys: pinOf(rekeyed) }))) && relay.connections[0].isClientClosed,
  );
  t.equal(await roundTrip(busy), 'hello');
});

t.test('a call that is aborted with a host-key error as its reason ends', async (t) => {
  const { using } = tenantOf(t, (await scene(t)).relay);
  const reason = await fails(t, ask(using({ hostKeys: pinOf(rekeyed) })), CHANGED);
  const stop = new AbortController();
  const dial = using().dial(echo.address, { signal: stop.signal });
  stop.abort(reason);
  await fails(t, dial, CHANGED);
});

t.test('two keys in use for one tenant are served over two logins, in one place', async (t) => {
  const { relay } = await scene(t);
  const { pool, using } = tenantOf(t, relay, { maxHosts: 1 });
  const remotes = () => [using(), using({ auth: { privateKey: secondKey.privateKey } })];
  for (let round = 0; round < 15; round++) {
    for (const remote of remotes()) await ask(remote);
    await Promise.all(remotes().map(ask));
  }
  t.same([relay.connections.length, pool.status().length], [2, 1]);
  await fails(t, ask(using({ auth: { privateKey: makeKey().privateKey } })), { reason: 'auth' });
});

t.test(
  'the login that is no longer used closes after idleMs, but not under its sockets or listeners',
  async (t) => {
    const { relay } = await scene(t);
    const { using } = tenantOf(t, relay, { idleMs: 50, drainMs: 0 });
    const old = await using().dial(echo.address);
    const listener = await using().listen('127.0.0.1:0', (socket) => socket.end('heard'));
    const kept = await using({ auth: { privateKey: secondKey.privateKey } }).dial(echo.address);
    t.equal(await readText(net.connect(listener.address)), 'heard');
    await listener.close();
    t.equal(await roundTrip(old), 'hello');
    await within(relay.connections[0].clientClosed, 'the old login to close');
    t.equal(await roundTrip(kept), 'hello');
  },
);

t.test('a tenant keeps four logins at most', async (t) => {
  const { relay } = await scene(t);
  const { using } = tenantOf(t, relay);
  for (let count = 0; count < 6; count++)
    await ask(using({ auth: [sshd.options.auth, { password: `${count}` }].flat() }));
  await until(() => relay.connections[0].isClientClosed && relay.connections[1].isClientClosed);
  t.equal(relay.connections.filter(({ isClientClosed }) => !isClientClosed).length, 4);
});

const pinned = (relay, hostKeys) => [{ ...named({ a: relay })[0], hostKeys }];

t.test('after update, a pool sends nothing to a host that the new pin refuses', async (t) => {
  const { relay, reached, secret } = await scene(t);
  const pool = poolOf(t, sshd, { hosts: pinned(relay, pinOf(sshd)), drainMs: 0 });
  const cutOff = once(await pool.dial(echo.address), 'error');
  pool.update(pinned(relay, pinOf(rekeyed)));
  const { candidates } = await fails(t, pool.dial(secret), { reason: 'no-host', retryable: false });
  isError(t, candidates[0].error, CHANGED);
  isError(t, (await cutOff)[0], CHANGED);
  t.same(reached, []);
});

t.test('also if the update comes during the login', async (t) => {
  const { relay, reached, secret } = await scene(t);
  relay.link.stallAt = 'auth';
  const pool = poolOf(t, sshd, { hosts: pinned(relay, pinOf(sshd)) });
  const dial = fails(t, pool.dial(secret), { reason: 'no-host' });
  await once(relay, 'stall');
  pool.update(pinned(relay, pinOf(rekeyed)));
  relay.resume();
  await dial;
  t.same(reached, []);
});

t.test('an equal pin changes nothing, and the pin of a new key is tried at once', async (t) => {
  const { relay, backend } = await scene(t);
  const backoff = { initialMs: NEVER_MS, maxMs: NEVER_MS };
  const pool = poolOf(t, sshd, { hosts: pinned(relay, pinOf(sshd)), backoff });
  await ask(pool);
  const states = record(pool, 'state');
  pool.update(pinned(relay, pinOf(sshd)));
  t.same([await ask(pool), states, relay.connections.length], ['hello', [], 1]);
  backend.port = rekeyed.port;
  pool.update(pinned(relay, pinOf(rekeyed)));
  t.same([await within(ask(pool), 'the dial'), relay.connections.length], ['hello', 2]);
});

t.test('a new policy that cannot answer carries no new dial, and cuts no socket', async (t) => {
  const { relay, reached, secret } = await scene(t);
  const pool = poolOf(t, sshd, { hosts: pinned(relay, pinOf(sshd)), drainMs: 0 });
  const kept = await pool.dial(echo.address);
  pool.update(
    pinned(relay, { verify: () => Promise.reject(Object.assign(new Error('down'), { retryable: true })) }),
  );
  await fails(t, pool.dial(secret, { timeoutMs: 300 }), { reason: 'no-host' });
  t.same([reached, await roundTrip(kept)], [[], 'hello']);
});
