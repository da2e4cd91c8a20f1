// Sockets, commands and listeners through cuts of their connection, against a real sshd.
import net from 'node:net';
import { pipeline } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { createOnDemandPool } from 'tunnelpool';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { startRelay } from '../fixtures/relay.js';
import { cut, fails, isError, MiB, named, NEVER_MS, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededDigest,
  seededStream,
  startEcho,
  startSink,
  startSource,
} from '../fixtures/targets.js';
import { nextEvent, record, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startKeeperHost());
const echo = await own(t, startEcho());
const LOST = { reason: 'lost' };
t.jobs = 3;

async function scene(t, options = {}, server = sshd, link = {}) {
  const relay = await own(t, startRelay(server, link));
  const pool = poolOf(t, server, { hosts: named({ a: relay }), resume: true, ...options });
  return { relay, pool };
}

for (const fault of ['reset', 'forget']) {
  t.test(`after a ${fault}, an open socket goes on, and the pool tells of the pause`, async (t) => {
    const { relay, pool } = await scene(t);
    const socket = await pool.dial(echo.address);
    await echoed(socket);
    const [states, pauses] = [record(pool, 'state'), record(pool, 'pause')];
    relay[fault]();
    t.equal(await echoed(socket, 'after'), 'after');
    t.same([states, pauses.map(({ paused }) => paused), relay.connections.length], [[], [true, false], 2]);
    isError(t, pauses[0].error, { reason: 'lost', host: 'a' });
    t.has(pool.status()[0], { state: 'ready', tunnels: 1, sockets: 1, paused: 0, resumes: 1 });
    t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
    await within(relay.connections[0].clientClosed, 'the old carrier to close');
  });

  t.test(`a download, an upload and a command are whole after each ${fault}`, async (t) => {
    const [source, sink] = [await own(t, startSource(8 * MiB)), await own(t, startSink())];
    const { relay, pool } = await scene(t, { tunnels: { max: 1 } });
    relay.on('connection', () => {
      const connection = relay.connections.at(-1);
      // Not every connection carries: one is dropped if the carrier that it should replace speaks again.
      if (pool.status()[0].resumes >= 2) return;
      connection.down.limit = 3 * MiB;
      connection.stalled.then(() => (fault === 'reset' ? connection.reset() : connection.hold()));
    });
    const upload = await pool.dial(sink.address, { allowHalfOpen: true });
    const [downloaded, uploaded, command] = await Promise.all([
      pool.dial(source.address).then(digestOf),
      pipeline(seededStream(8 * MiB), upload).then(() => readText(upload)),
      pool.host('a').exec(`head -c ${4 * MiB} /dev/zero; exit 3`),
    ]);
    t.strictSame([downloaded, JSON.parse(uploaded)], [seededDigest(8 * MiB), seededDigest(8 * MiB)]);
    t.same([command.stdout.length, command.exitCode, pool.status()[0].resumes >= 3], [4 * MiB, 3, true]);
  });
}

t.test('a remote listener keeps its port and its sockets', async (t) => {
  const { relay, pool } = await scene(t);
  const { address } = await pool
    .host('a')
    .listen('127.0.0.1:0', (socket) => socket.on('error', () => {}).pipe(socket));
  const client = net.connect(address);
  await echoed(client);
  const events = record(pool, 'listener');
  relay.reset();
  t.same([await echoed(client, 'old'), await roundTrip(net.connect(address)), events], ['old', 'hello', []]);
  client.destroy();
});

t.test('keepalive, a rekey and the health check stand still through an outage', async (t) => {
  const probe = ({ dialer }) => dialer.dial(echo.address);
  const { relay, pool } = await scene(t, {
    keepalive: { intervalMs: 300, timeoutMs: 1500 },
    deadlines: { versionMs: 1000, handshakeMs: 3000 },
    rekey: { afterMs: 300 },
    healthCheck: { probe, intervalMs: 100, timeoutMs: 2000, failures: 1 },
  });
  const socket = await pool.dial(echo.address);
  await echoed(socket);
  const states = record(pool, 'state');
  relay.blackHole();
  const dial = pool.dial(echo.address);
  await until(() => pool.status()[0].failures >= 6, 'an outage that is longer than each of them');
  t.has(pool.status()[0], { state: 'ready', paused: 1 });
  relay.reset();
  relay.resume();
  t.same([await echoed(socket), await roundTrip(await dial), states], ['x', 'hello', []]);
});

t.test('a carrier that speaks again is kept', async (t) => {
  const { relay, pool } = await scene(t);
  const socket = await pool.dial(echo.address);
  relay.blackHole();
  const reply = echoed(socket);
  await nextEvent(pool, 'pause', { paused: true });
  relay.connections[0].resume();
  t.equal(await reply, 'x');
  relay.resume();
  await until(() => relay.connections[1]?.isClientClosed, 'the spare login to close');
  t.same([await echoed(socket), relay.connections[0].isClientClosed], ['x', false]);
});

t.test('a new dial goes to another host meanwhile', async (t) => {
  const [a, b] = [await own(t, startRelay(sshd)), await own(t, startRelay(sshd))];
  const pool = poolOf(t, sshd, { hosts: named({ a, b }), resume: true });
  await pool.ready({ count: 2 });
  a.blackHole();
  a.reset();
  await nextEvent(pool, 'pause', { host: 'a' });
  for (let count = 0; count < 4; count++) t.equal((await pool.dial(echo.address)).destroy().via, 'b');
});

t.test('another host that answers does not end a paused tunnel', async (t) => {
  const [a, b] = [await own(t, startRelay(sshd)), await own(t, startRelay(sshd))];
  const hosts = named({ a, b });
  const pool = poolOf(t, sshd, { hosts, resume: true, keepalive: { replacedMs: 2000 } });
  await pool.ready({ count: 2 });
  const socket = await pool.host('a').dial(echo.address);
  const paused = nextEvent(pool, 'pause', { host: 'a' });
  a.blackHole();
  socket.write('query ');
  await paused;
  await sleep(2500);
  a.resume();
  t.equal(await roundTrip(socket), 'query hello');
});

t.test('after forMs a socket fails as lost, and the keeper goes', async (t) => {
  const server = await own(t, startKeeperHost());
  const { relay, pool } = await scene(t, { resume: { forMs: 2000 } }, server);
  const socket = await pool.dial(echo.address);
  relay.blackHole();
  socket.write('x');
  await fails(t, readText(socket), LOST, /not be resumed within 2 s \(resume.forMs\)/);
  await server.isClean();
});

t.test('an idle tunnel keeps its keeper for longer than forMs', async (t) => {
  const { pool } = await scene(t, { resume: { forMs: 2000 } });
  t.has(await pool.host('a').exec('sleep 4; echo awake'), { stdout: 'awake\n' });
});

for (const signal of ['SIGKILL', 'SIGTERM']) {
  t.test(`once a keeper has had ${signal}, its sockets fail at once, and a new tunnel serves`, async (t) => {
    const server = await own(t, startKeeperHost());
    const { pool } = await scene(t, { resume: { forMs: NEVER_MS } }, server);
    const socket = await pool.dial(echo.address);
    process.kill(server.processes().find(({ detached }) => detached).pid, signal);
    await fails(t, readText(socket), LOST, /keeper on the host is gone/);
    t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
    t.equal(server.folders().length, 1);
    await pool.close();
    t.same(server.folders(), []);
    await until(() => server.processes().length === 0, 'its processes to end');
  });
}

t.test('a key that has been revoked cannot resume, and its successor can', async (t) => {
  const [old, next] = [makeKey(), makeKey()];
  const server = await own(t, startKeeperHost({ authorizedKeys: [old.publicKey, next.publicKey] }));
  const relay = await own(t, startRelay(server));
  const hostsWith = ({ privateKey }) => [{ ...named({ a: relay })[0], auth: { privateKey } }];
  const pool = poolOf(t, server, { hosts: hostsWith(old), resume: true });
  const socket = await pool.dial(echo.address);
  await pool
    .host('a')
    .exec(`sed -i '\\#${old.publicKey.split(' ')[1]}#d' ${server.dir}/.ssh/authorized_keys`);
  relay.reset();
  isError(t, (await nextEvent(pool, 'attempt')).error, { reason: 'auth' });
  t.equal(pool.status()[0].paused, 1);
  pool.update(hostsWith(next));
  t.equal(await echoed(socket), 'x');
});

t.test('a socket outlives the loss of its jump host, or of its via', async (t) => {
  const bastion = await own(t, startSshd());
  const viaPool = poolOf(t, bastion);
  const pools = [{ jump: [bastion.address] }, { via: viaPool }].map((way) =>
    poolOf(t, sshd, { ...way, resume: true }),
  );
  const sockets = await Promise.all(pools.map((pool) => pool.dial(echo.address)));
  await bastion.restart();
  t.same(await Promise.all(sockets.map((socket) => echoed(socket))), ['x', 'x']);
  t.same(
    pools.map((pool) => pool.status()[0].resumes),
    [1, 1],
  );
});

t.test('on demand, a socket resumes with no new call', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = createOnDemandPool({ allowAddress: () => true });
  t.teardown(() => cut(pool));
  const entry = { ...sshd.options, host: relay.address };
  await roundTrip(await pool.host('a', entry).dial(echo.address));
  const socket = await pool.host('a', { ...entry, resume: true }).dial(echo.address);
  relay.reset();
  t.equal(await echoed(socket), 'x');
  const longer = pool.host('a', { ...entry, resume: { forMs: NEVER_MS } });
  await fails(t, longer.dial(echo.address), { reason: 'config', option: 'resume.forMs' });
});

t.test('a tunnel that drains resumes too', async (t) => {
  const { relay, pool } = await scene(t);
  const socket = await pool.dial(echo.address);
  const closed = pool.close({ drainMs: NEVER_MS });
  relay.reset();
  t.equal(await roundTrip(socket), 'hello');
  await within(closed, 'close');
});

t.test('each of several tunnels gets a carrier, and a tunnel counts once', async (t) => {
  const { relay, pool } = await scene(t, { tunnels: { min: 3 } });
  await until(() => pool.status()[0].tunnels === 3);
  const sockets = await Promise.all([1, 2, 3].map(() => pool.dial(echo.address)));
  relay.forget();
  t.same(await Promise.all(sockets.map((socket) => echoed(socket))), ['x', 'x', 'x']);
  t.has(pool.status()[0], { tunnels: 3, sockets: 3, resumes: 3 });
  t.equal(relay.connections.length, 6);
});

t.test('carriers obey the backoff', async (t) => {
  const { relay, pool } = await scene(t, { backoff: { initialMs: NEVER_MS, maxMs: NEVER_MS } });
  const socket = (await pool.dial(echo.address)).on('error', () => {});
  relay.reset();
  await echoed(socket);
  relay.reset();
  await nextEvent(pool, 'pause', { paused: true });
  await fails(t, pool.dial(echo.address, { timeoutMs: 500 }), { reason: 'no-host' }, /is paused/);
  t.same([relay.connections.length, pool.status()[0].paused], [2, 1]);
});

t.test('connect and jump hosts refuse the option', async (t) => {
  await fails(
    t,
    tunnelTo(t, sshd, { address: { host: sshd.address, resume: true } }),
    { option: 'resume' },
    /needs a pool/,
  );
  t.throws(() => poolOf(t, sshd, { jump: [{ host: sshd.address, resume: true }] }), {
    option: 'jump[0].resume',
  });
  for (const [resume, option] of [
    ['yes', 'resume'],
    [{ forMs: 0 }, 'resume.forMs'],
  ])
    t.throws(() => poolOf(t, sshd, { resume }), { reason: 'config', option });
});
