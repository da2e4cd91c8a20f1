import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { Registry } from 'prom-client';
import t from 'tap';
import { createOnDemandPool, createSocket, pinnedHostKeys } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { registerMetrics } from 'tunnelpool/metrics';
import { forwardLocal, forwardRemote } from 'tunnelpool/proxy';
import { countersOf } from '../../../dist/pool/counters.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { cut, fails, isError, MiB, NEVER_MS, own, statesOf } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall } from '../../fixtures/stalls.js';
import { readText, roundTrip, startEcho, startHttp, startTarget } from '../../fixtures/targets.js';
import { nextEvent, record, until } from '../../fixtures/waits.js';
import { bcryptKey } from '../../trust/keys/costly-keys.js';

const secondKey = makeKey();
const sshd = await own(t, startSshd({ authorizedKeys: [secondKey.publicKey] }));
const echo = await own(t, startEcho());
const bastion = { host: sshd.address, ...sshd.options };
t.jobs = 4;

function poolFor(t, options = {}) {
  const pool = createOnDemandPool({
    idleMs: NEVER_MS,
    allowAddress: (address) => address === sshd.host,
    ...options,
  });
  t.teardown(() => cut(pool));
  return pool;
}

const ask = async (remote) => roundTrip(await remote.dial(echo.address));
const keysOf = (pool) =>
  pool
    .status()
    .map(({ name }) => name)
    .sort();
const idle = (pool) => until(() => pool.status().every(({ sockets }) => sockets === 0));

t.test('a key connects at its first call, and shares its tunnel with no other key', async (t) => {
  const pool = poolFor(t);
  const attempts = record(pool, 'attempt');
  const [a, b] = [pool.host('a', bastion), pool.host('b', bastion)];
  t.same(pool.status(), []);
  const portOf = async (remote) => (await remote.exec('echo $SSH_CONNECTION')).stdout;
  const [first, second, other] = await Promise.all([a, pool.host('a', { ...bastion }), b].map(portOf));
  t.equal(first, second);
  t.not(first, other);
  t.same(attempts.map(({ host }) => host).sort(), ['a', 'b']);
  t.equal((await a.dial(echo.address)).destroy().via, 'a');
});

t.test("the pool's options are the defaults, and its auth function is told the key", async (t) => {
  const asked = [];
  const auth = ({ host }) => (asked.push(host), sshd.options.auth);
  const pool = poolFor(t, { ...sshd.options, auth });
  t.equal(await ask(pool.host('a', sshd.address)), 'hello');
  t.equal(
    await ask(pool.host('b', { host: sshd.address, jump: [{ host: sshd.address, name: 'a' }] })),
    'hello',
  );
  t.same(asked, ['a', 'b', 'b']);
});

t.test('a bad entry fails its own calls, names its field, and takes no place', async (t) => {
  const pool = poolFor(t);
  await ask(pool.host('a', bastion));
  for (const [option, change] of [
    ['auth', { auth: undefined }],
    ['auth.privateKey', { auth: { privateKey: '' } }],
    ['auth.privateKey', { auth: { privateKey: undefined } }],
    ['hostKeys', { hostKeys: undefined }],
    ['host', { host: 'not a host' }],
  ]) {
    for (const key of ['a', 'b'])
      await fails(t, ask(pool.host(key, { ...bastion, ...change })), { reason: 'config', option, host: key });
  }
  await fails(t, pool.host('b', bastion).dial('no port'), { reason: 'config' });
  await fails(
    t,
    pool.host('b', bastion).listen('no port', () => {}),
    { reason: 'config' },
  );
  t.same(statesOf(pool), { a: 'ready' });
  t.throws(() => pool.host('', bastion), { reason: 'config' });
  for (const options of [{ hosts: [] }, { route() {} }, { maxHosts: 0 }, { idleMs: -1 }])
    t.throws(() => createOnDemandPool(options), { reason: 'config', option: Object.keys(options)[0] });
});

t.test('a wrong passphrase fails each call, and the right one works at once', async (t) => {
  const pool = poolFor(t);
  const { privateKey, publicKey } = makeKey({ passphrase: 'right' });
  sshd.authorize(publicKey);
  const using = (passphrase) => ask(pool.host('a', { ...bastion, auth: { privateKey, passphrase } }));
  for (let i = 0; i < 2; i++) await fails(t, using('wrong'), { reason: 'config', option: 'auth.passphrase' });
  t.equal(await using('right'), 'hello');
});

t.test(
  'a refused login is sent once, even if its host has to make room, and a new key is tried at once',
  async (t) => {
    const pool = poolFor(t, { maxHosts: 1 });
    const attempts = record(pool, 'attempt');
    const wrong = pool.host('a', { ...bastion, auth: { privateKey: makeKey().privateKey } });
    // The host cannot have refused before this, so calls that end within 5 s of it must share one attempt.
    const startedAt = performance.now();
    const { message } = await fails(t, ask(wrong), { reason: 'auth', host: 'a' });
    t.equal(pool.status()[0].retryAt, undefined);
    await fails(t, ask(wrong), { reason: 'auth', message });
    await ask(pool.host('b', bastion));
    await fails(t, ask(wrong), { reason: 'auth', message });
    const allowed = Math.ceil((performance.now() - startedAt) / 5000);
    const sent = attempts.filter(({ error }) => error).length;
    t.ok(sent >= 1 && sent <= allowed, `it was sent ${sent} times`);
    t.equal(await ask(pool.host('a', bastion)), 'hello');
  },
);

t.test("a call fails with the host's own error", async (t) => {
  const pool = poolFor(t);
  const stall = await own(t, startStall('silence'));
  const dial = (key, change) =>
    pool.host(key, { ...bastion, ...change }).dial(echo.address, { timeoutMs: 1500 });
  await Promise.all([
    fails(t, dial('down', { host: `127.0.0.1:${await freePort()}` }), {
      reason: 'unreachable',
      code: 'ECONNREFUSED',
      host: 'down',
    }),
    fails(t, dial('stuck', { host: stall.address }), { reason: 'timeout', phase: 'version', host: 'stuck' }),
    fails(t, dial('barred', { allowAddress: () => false }), { reason: 'config', option: 'host' }),
  ]);
});

t.test('a key that has just been accepted works for the next call', async (t) => {
  const pool = poolFor(t);
  const pinned = (key) => pool.host('a', { ...bastion, hostKeys: pinnedHostKeys([key]) });
  const error = await fails(t, ask(pinned(secondKey.publicKey)), { reason: 'host-key-changed' });
  t.equal(await ask(pinned(error.hostKey.fingerprint)), 'hello');
});

t.test('past maxHosts the longest idle host makes room', async (t) => {
  const pool = poolFor(t, { maxHosts: 2 });
  for (const key of ['a', 'b', 'a', 'c']) {
    await ask(pool.host(key, bastion));
    await idle(pool);
  }
  t.same(keysOf(pool), ['a', 'c']);
});

t.test('an idle host that is stuck as it leaves holds up no call while another is idle', async (t) => {
  const pool = poolFor(t, { maxHosts: 2, drainMs: NEVER_MS });
  const relay = await own(t, startRelay(sshd));
  const socket = await pool.host('stuck', { ...bastion, host: relay.address }).dial(echo.address);
  socket.write('last');
  await once(socket, 'data');
  relay.blackHole();
  // Its host never confirms this close, so its drain lasts.
  socket.destroy();
  await idle(pool);
  await ask(pool.host('well', bastion));
  await idle(pool);
  t.equal(
    await roundTrip(await pool.host('new', bastion).dial(echo.address, { timeoutMs: 10_000 })),
    'hello',
  );
  t.same(statesOf(pool), { new: 'ready', stuck: 'draining' });
});

t.test('while none is idle, calls wait their turn until their deadline', async (t) => {
  const pool = poolFor(t, { maxHosts: 1, limits: { waitingDials: 2 } });
  const dial = (key, options) => pool.host(key, bastion).dial(echo.address, options);
  const held = await dial('a');
  const late = fails(
    t,
    dial('late', { timeoutMs: 50 }),
    { reason: 'timeout', phase: 'wait', host: 'late' },
    /maxHosts/,
  );
  const served = [];
  const waiting = ['b', 'c', 'b'].map((key) => dial(key).then((socket) => served.push(socket.destroy().via)));
  await fails(t, dial('b'), { reason: 'overloaded' });
  await late;
  t.same([keysOf(pool), served], [['a'], []]);
  held.destroy();
  await Promise.all(waiting);
  t.same(served, ['b', 'b', 'c']);
});

t.test('a host leaves after idleMs with no socket, command or listener', async (t) => {
  const pool = poolFor(t, { idleMs: 50 });
  const socket = await pool.host('socket', bastion).dial(echo.address);
  const listener = await pool.host('listener', bastion).listen('127.0.0.1:0', () => {});
  const stop = new AbortController();
  const command = pool.host('command', bastion).exec('sleep 60', { signal: stop.signal });
  await until(() => pool.status().some(({ name, sockets }) => name === 'command' && sockets === 1));
  await ask(pool.host('done', bastion));
  await until(() => !keysOf(pool).includes('done'));
  t.same(statesOf(pool), { socket: 'ready', listener: 'ready', command: 'ready' });
  stop.abort();
  socket.destroy();
  await Promise.all([t.rejects(command), listener.close()]);
  await until(() => pool.status().length === 0);
});

t.test('evict ends all that a key has, and its next call connects anew', async (t) => {
  const pool = poolFor(t, { maxHosts: 1 });
  const remote = pool.host('a', bastion);
  const socket = await remote.dial(echo.address);
  await remote.listen('127.0.0.1:0', () => {});
  const waiting = fails(t, ask(pool.host('b', bastion)), { reason: 'closed', host: 'b' });
  await Promise.all([pool.evict('b'), waiting, pool.evict('unknown')]);
  const [cut, lost] = [once(socket, 'error'), nextEvent(pool, 'listener', { listening: false })];
  await pool.evict('a', { drainMs: 0 });
  isError(t, (await cut)[0], { reason: 'closed', host: 'a' }, /evicted/);
  isError(t, (await lost).error, { reason: 'closed' });
  t.same(pool.status(), []);
  t.equal(await ask(remote), 'hello');
  await pool[Symbol.asyncDispose]();
  await fails(t, ask(remote), { reason: 'closed' });
});

t.test('a listen whose key is evicted just as the host grants it fails', async (t) => {
  const pool = poolFor(t);
  pool.once('listener', () => pool.evict('a'));
  await fails(
    t,
    pool.host('a', bastion).listen('127.0.0.1:0', () => {}),
    { reason: 'closed' },
    /evicted/,
  );
});

t.test("one tenant's unread data leaves another its full window", async (t) => {
  const pool = poolFor(t, { tunnels: { max: 1 } });
  const quiet = await own(
    t,
    startTarget((socket) => socket.resume()),
  );
  // Each holds the window that it opened with. In one budget they would leave a new socket a quarter MiB.
  await Promise.all(Array.from({ length: 300 }, () => pool.host('hoarder', bastion).dial(quiet.address)));
  const eager = await own(
    t,
    startTarget((socket) => socket.write(Buffer.alloc(2 * MiB))),
  );
  const unread = await pool.host('other', bastion).dial(eager.address);
  await t.resolves(until(() => countersOf(pool).bytesRead >= 2 * MiB, 'a full window'));
  unread.destroy();
});

t.test('its Remote works with agents, createSocket, forwards and metrics', async (t) => {
  const pool = poolFor(t);
  const registry = new Registry();
  t.teardown(registerMetrics(pool, registry));
  const series = async () => (await registry.metrics()).split('\n').map((line) => line.split(' ')[0]);
  const before = await series();

  const web = await own(t, startHttp());
  const agent = httpAgent(pool.host('agent', bastion));
  const [response] = await once(http.get(`http://${web.address}/x`, { agent }), 'response');
  t.equal(await readText(response), 'hello from /x');
  t.equal(await roundTrip(createSocket(pool.host('socket', bastion)).connect(echo.port, echo.host)), 'hello');
  for (const forward of [forwardLocal, forwardRemote]) {
    const { address } = await own(
      t,
      forward(pool.host(forward.name, bastion), { listen: 0, to: echo.address }),
    );
    t.equal(await roundTrip(net.connect(address)), 'hello');
  }
  await t.rejects(ask(pool.host('bad', { ...bastion, hostKeys: pinnedHostKeys([secondKey.publicKey]) })));
  t.same(await series(), before, 'no tenant and no first failure adds a series');
  t.match(
    await registry.metrics(),
    /hosts\{state="ready"\} 4\n[^]*dials_total\{outcome="host-key-changed"\} 1\n/,
  );
});

t.test('tenants that have left hold no memory and no timer', async (t) => {
  const script = runScript(
    sshd,
    `const { createOnDemandPool } = await import('tunnelpool');
    const pool = createOnDemandPool({ maxHosts: 1, idleMs: 20, allowAddress: () => true });
    const held = await pool.host('holder', { host: input.host, ...login }).dial(input.to);
    const policies = [];
    const giveUp = (key) => {
      const hostKeys = { verify: () => true };
      policies.push(new WeakRef(hostKeys));
      return pool.host(key, { host: input.host, ...login, hostKeys }).dial(input.to, { timeoutMs: key === 'served' ? 60000 : 1 });
    };
    for (let i = 0; i < 20; i++) await giveUp('waiter' + i).catch(() => {});
    held.destroy();
    await giveUp('served').then((socket) => void socket.destroy());
    for (let i = 0; i < 500 && (pool.status().length > 0 || policies.some((each) => each.deref())); i++) {
      await new Promise((resolve) => setTimeout(resolve, 20));
      gc();
    }
    console.log(pool.status().length, policies.filter((each) => each.deref()).length);`,
    { host: sshd.address, to: echo.address },
  );
  t.same(
    await script.ended(),
    { code: 0, stdout: '0 0\n', stderr: '' },
    'the process ends with the pool open',
  );
});

t.test('a call that waits for its key to be decrypted says so, and delays no other key', async (t) => {
  const pool = poolFor(t);
  const auth = { privateKey: bcryptKey(1024), passphrase: 'any' };
  const dialed = pool.host('costly', { ...bastion, auth }).dial(echo.address, { timeoutMs: 100 });
  await fails(t, dialed, { reason: 'timeout', phase: 'auth' }, /still decrypting its private key/);
  t.equal(await ask(pool.host('other', bastion)), 'hello');
});
