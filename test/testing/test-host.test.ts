import { execFile } from 'node:child_process';
import dns from 'node:dns/promises';
import { once } from 'node:events';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { promisify } from 'node:util';
import t from 'tap';
import { connect, createOnDemandPool, createPool } from 'tunnelpool';
import { startTestHost } from 'tunnelpool/testing';
import { parseTargets } from '../../dist/testing/targets.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { saveBlocks } from '../fixtures/pages.js';
import { spawnOwned, tempDir } from '../fixtures/processes.js';
import { cut, fails, MiB, own } from '../fixtures/scene.js';
import { fileWith, sshConfig } from '../fixtures/ssh-client.js';
import * as targets from '../fixtures/targets.js';
import { nextEvent, rejection, until, within } from '../fixtures/waits.js';

const { digestOf, readText, roundTrip, seededDigest, seededStream, startEcho, startTarget } = targets;
const echo = await own(t, startEcho());
const node = (...args) =>
  promisify(execFile)(process.execPath, args, {
    cwd: join(import.meta.dirname, '../..'),
    env: {},
    timeout: 60_000,
  });

async function scene(t, options = {}, hostOptions = undefined) {
  const bastion = await own(t, startTestHost(hostOptions));
  const pool = createPool({ hosts: [bastion.host], backoff: { initialMs: 20, maxMs: 100 }, ...options });
  t.teardown(() => cut(pool));
  await pool.ready();
  return { bastion, pool };
}

/** Both ends of one new connection. */
async function pair(t, pool) {
  const target = await own(
    t,
    startTarget(() => {}),
  );
  const accepted = once(target.server, 'connection');
  const near = await pool.dial(target.address, { allowHalfOpen: true });
  near.on('error', () => {});
  return { near, far: (await accepted)[0] };
}

t.test('it reaches its targets, and nothing else', async (t) => {
  const unix = await own(t, startEcho({ path: join(tempDir(), 'echo') }));
  const map = {
    'DB.internal:5432': echo.address,
    '[0:0::1]:80': { path: unix.address },
    '/run/app.sock': { host: echo.host, port: echo.port },
    'down.internal:1': `127.0.0.1:${await freePort()}`,
  };
  const { pool } = await scene(t, {}, { targets: map });
  for (const to of ['db.internal:5432', 'db.INTERNAL.:5432', '[::1]:80', '/run/app.sock'])
    t.equal(await roundTrip(await pool.dial(to)), 'hello', to);
  for (const to of [echo.address, unix.address, 'db.internal:5433', 'down.internal:1'])
    await fails(t, pool.dial(to), { reason: 'target-unreachable' });
  const none = await scene(t, {}, { targets: {} });
  await fails(t, none.pool.dial(echo.address), { reason: 'target-unreachable' });
});

t.test('without targets it reaches loopback, judged by the address that a name leads to', async (t) => {
  const { pool } = await scene(t);
  const unix = await own(t, startEcho({ path: join(tempDir(), 'echo') }));
  for (const host of ['127.0.0.1', 'localhost'])
    t.equal(await roundTrip(await pool.dial({ host, port: echo.port })), 'hello', host);
  await fails(t, pool.dial(unix.address), { reason: 'target-unreachable' });

  const names = {
    'app.test': ['127.0.0.2', '127.0.0.1'],
    localhost: ['192.0.2.1', '2001:db8::1', '::ffff:192.0.2.1'],
    'mixed.test': ['192.0.2.1', '::1'],
  };
  const lookups = t.capture(dns, 'lookup', async (name) => names[name].map((address) => ({ address })));
  t.equal(await roundTrip(await pool.dial({ host: 'app.test', port: echo.port })), 'hello', 'it tries each');
  t.equal(lookups().length, 1);
  // These only ask where a dial would go, so that a wrong answer sends nothing there.
  const resolve = parseTargets(undefined);
  t.strictSame(await resolve({ host: 'localhost', port: 80 }), []);
  t.strictSame(await resolve({ host: 'mixed.test', port: 80 }), [{ host: '::1', port: 80 }]);
});

t.test('a bad option is named', async (t) => {
  for (const [options, message] of [
    [{ target: {} }, /unknown option "target"/],
    [{ targets: ['db:1'] }, /targets must be a plain object/],
    [{ targets: new Map() }, /targets must be a plain object/],
    [{ targets: { db: echo.address } }, /targets "db" has no port/],
    [{ targets: { 'db:1': 80 } }, /targets\["db:1"\] must be "host:port"/],
  ])
    await fails(t, startTestHost(options), { reason: 'config' }, message);
});

t.test('it takes only its own user and key, and runs nothing', async (t) => {
  const { bastion, pool } = await scene(t);
  const { host } = bastion;
  const other = await own(t, startTestHost());
  await fails(t, connect({ ...host, auth: other.host.auth }), { reason: 'auth' });
  await fails(t, connect({ ...host, auth: { privateKey: makeKey().privateKey } }), { reason: 'auth' });
  await fails(t, connect({ ...host, username: 'root' }), { reason: 'auth' });
  await fails(t, connect({ ...host, hostKeys: other.host.hostKeys }), { reason: 'host-key-changed' });
  const remote = pool.host(pool.status()[0].name);
  await fails(t, remote.exec('true'), { reason: 'target-prohibited' });
  await fails(
    t,
    remote.listen(0, () => {}),
    { reason: 'target-prohibited' },
  );
  await within(pool.close(), 'the pool to close');
});

t.test('it serves an on-demand pool, and as a jump host', async (t) => {
  const [first, second] = [await own(t, startTestHost()), await own(t, startTestHost())];
  const pool = await own(t, createOnDemandPool({ allowAddress: () => true }));
  t.equal(await roundTrip(await pool.host('tenant', first.host).dial(echo.address)), 'hello');
  const tunnel = await own(t, connect({ ...second.host, jump: [first.host] }));
  t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
});

t.test('either side may end first, and still read all that the other sends', async (t) => {
  const { pool } = await scene(t);
  for (const order of [
    ['near', 'far'],
    ['far', 'near'],
  ]) {
    const ends = await pair(t, pool);
    const [first, second] = order.map((name) => ends[name]);
    seededStream(6 * MiB).pipe(first);
    t.strictSame(await within(digestOf(second), 'the first half'), seededDigest(6 * MiB));
    seededStream(6 * MiB, 2).pipe(second);
    t.strictSame(await within(digestOf(first), 'the second half'), seededDigest(6 * MiB, 2));
    await until(() => ends.near.destroyed && ends.far.destroyed && pool.status()[0].sockets === 0);
  }
});

t.test('a reader that stalls holds up its writer, and no other socket', async (t) => {
  const { pool } = await scene(t, { limits: { windowBytes: MiB } });
  const [up, down] = [await pair(t, pool), await pair(t, pool)];
  const sent = [up.near, down.far].map((socket) => pipeline(seededStream(48 * MiB), socket));
  // Sockets take turns, so both would have finished by the end of this one.
  const busy = await pool.dial(echo.address);
  t.strictSame(await digestOf(seededStream(64 * MiB).pipe(busy)), seededDigest(64 * MiB));
  t.notOk(up.near.writableEnded, 'the upload waits');
  t.notOk(down.far.writableEnded, 'the download waits');
  const whole = seededDigest(48 * MiB);
  t.strictSame(await Promise.all([digestOf(up.far), digestOf(down.near), ...sent]), [
    ...[whole, whole, undefined, undefined],
  ]);
});

t.test('a finished upload arrives whole, though the pool closes first', async (t) => {
  // A unix socket's buffer is small, so the host holds most of it.
  const target = await own(
    t,
    startTarget(() => {}, { path: join(tempDir(), 'slow') }),
  );
  const { pool } = await scene(t, {}, { targets: { 'slow:1': target.address } });
  const [[far], near] = await Promise.all([once(target.server, 'connection'), pool.dial('slow:1')]);
  await pipeline(seededStream(MiB), near);
  near.destroy();
  await pool.close();
  t.strictSame(await within(digestOf(far), 'the upload'), seededDigest(MiB));
});

t.test('a close by one side reaches the other', async (t) => {
  const { pool } = await scene(t);
  const download = await pair(t, pool);
  const endless = pipeline(seededStream(Infinity), download.far);
  await once(download.near, 'data');
  download.near.destroy();
  t.match(await rejection(endless), { code: /EPIPE|ECONNRESET/ });
  const upload = await pair(t, pool);
  const refused = pipeline(seededStream(Infinity), upload.near);
  await once(upload.far, 'data');
  upload.far.resetAndDestroy();
  t.match(await rejection(refused), { code: 'EPIPE' });
});

for (const fault of ['cut', 'freeze', 'stop', 'close']) {
  t.test(`${fault} is an error to both ends`, async (t) => {
    const keepalive = fault === 'freeze' ? { intervalMs: 200, timeoutMs: 2000 } : {};
    const { bastion, pool } = await scene(t, { keepalive });
    const { near, far } = await pair(t, pool);
    const outcomes = Promise.all([rejection(readText(near)), rejection(readText(far))]);
    await bastion[fault]();
    const [ours, theirs] = await outcomes;
    t.match(ours, { reason: 'lost', phase: fault === 'freeze' ? 'keepalive' : /./ });
    t.match(theirs, { code: 'ECONNRESET' });
    if (fault === 'stop' || fault === 'close')
      await fails(t, connect(bastion.host), { reason: 'unreachable', code: 'ECONNREFUSED' });
    if (fault === 'close') return void (await fails(t, bastion.start(), { reason: 'closed' }));
    if (fault === 'stop') await bastion.start();
    t.equal(await roundTrip(await pool.dial(echo.address)), 'hello', 'the next dial works');
  });
}

t.test('starts and stops may repeat and overlap', async (t) => {
  const bastion = await own(t, startTestHost());
  await Promise.all([bastion.start(), bastion.stop(), bastion.stop(), bastion.start(), bastion.start()]);
  await (await connect(bastion.host)).close();
  await Promise.all([bastion.stop(), bastion.close(), bastion.close()]);
  await fails(t, connect(bastion.host), { reason: 'unreachable' });
});

t.test('with resume, a stream stays whole through a cut, a freeze and a stop', async (t) => {
  const { bastion, pool } = await scene(t, { resume: true, keepalive: { intervalMs: 500 } });
  const socket = await pool.dial(echo.address);
  const echoed = digestOf(socket);
  const chunks = targets.seededChunks(12 * MiB);
  const send = () => Array.from({ length: 32 }, () => socket.write(chunks.next().value));
  for (const fault of [bastion.cut, bastion.freeze, () => bastion.stop().then(bastion.start)]) {
    const before = socket.bytesRead;
    send();
    await until(() => socket.bytesRead > before);
    await until(() => pool.status()[0].paused === 0);
    await Promise.all([nextEvent(pool, 'pause', { paused: false }), fault(), send()]);
  }
  socket.end();
  t.strictSame(await within(echoed, 'the echo'), seededDigest(12 * MiB));
});

t.test('with resume, both ends fail after forMs', async (t) => {
  const { bastion, pool } = await scene(t, { resume: { forMs: 1000 } });
  const { near, far } = await pair(t, pool);
  const outcomes = Promise.all([rejection(readText(near)), rejection(readText(far))]);
  await bastion.stop();
  t.match(await outcomes, [{ reason: 'lost' }, { code: 'ECONNRESET' }]);
});

t.test('the real ssh forwards through it, and gets no command', async (t) => {
  const sink = await own(t, targets.startSink());
  const bastion = await own(
    t,
    startTestHost({ targets: { 'sink:1': sink.address, 'echo:1': echo.address } }),
  );
  const { host, port, username, auth } = bastion.host;
  const config = sshConfig(
    ...[`HostName ${host}`, `Port ${port}`, `User ${username}`, `IdentityFile ${fileWith(auth.privateKey)}`],
    ...['IdentityAgent none', 'BatchMode yes', 'StrictHostKeyChecking accept-new', 'RekeyLimit 2M'],
  );
  const ssh = (...args) => {
    const child = spawnOwned('ssh', ['-F', config, ...args]);
    const ended = Promise.all([once(child, 'close'), readText(child.stdout), readText(child.stderr)]);
    return {
      child,
      ended: within(ended, 'ssh').then(([[code], stdout, stderr]) => ({ code, stdout, stderr })),
    };
  };
  const upload = ssh('-W', 'sink:1', 'bastion');
  seededStream(8 * MiB).pipe(upload.child.stdin);
  t.match(await upload.ended, { code: 0, stdout: JSON.stringify(seededDigest(8 * MiB)) });
  t.match(await ssh('bastion', 'true').ended, { code: 255, stderr: /exec request failed/ });
  t.match(await ssh('-W', echo.address, 'bastion').ended, { code: 255, stderr: /open failed/ });
  const idle = ssh('-W', 'echo:1', 'bastion');
  idle.child.stdin.write('hello');
  await within(once(idle.child.stdout, 'data'), 'the echo');
  bastion.cut();
  t.match(await idle.ended, { code: 255 });
});

t.test('after close it keeps no process alive, whatever it was doing', async (t) => {
  const deaf = await own(
    t,
    startTarget(() => {}),
  );
  const script = `
    import net from 'node:net';
    import { createPool } from 'tunnelpool';
    import { startTestHost } from 'tunnelpool/testing';
    const bastion = await startTestHost();
    const pools = [false, true].map((resume) => createPool({ hosts: [bastion.host], resume }));
    for (const pool of pools) (await pool.dial('${deaf.address}')).on('error', () => {}).end(Buffer.alloc(2 ** 23));
    bastion.freeze();
    net.connect(bastion.host).on('error', () => {}).resume();
    for (const pool of pools) (await pool.dial('${deaf.address}')).on('error', () => {});
    await bastion[Symbol.asyncDispose]();
    await Promise.allSettled(pools.map((pool) => pool.close({ drainMs: 0 })));`;
  t.strictSame(await node('--input-type=module', '-e', script), { stdout: '', stderr: '' });
});

t.test('the example in docs/testing.md passes, and exits', async (t) => {
  const { stdout } = await node(
    '--test-reporter=tap',
    join(saveBlocks(t, 'docs/testing.md'), 'outage.test.js'),
  );
  t.match(stdout, /^# pass 1$/m);
});
