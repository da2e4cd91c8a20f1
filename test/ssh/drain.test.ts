// What a drain does about bytes that the host has yet to pass on, and about commands.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, statSync } from 'node:fs';
import { connect as connectTcp } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect as connectTls, createSecureContext, TLSSocket } from 'node:tls';
import t from 'tap';
import { connect, createOnDemandPool, createPool, createSocket } from 'tunnelpool';
import { tunnelpool } from '../fixtures/command.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, MiB, named, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import {
  digestOf,
  roundTrip,
  seededChunks,
  seededDigest,
  seededStream,
  startEcho,
  startTarget,
} from '../fixtures/targets.js';
import { nextEvent, rejection, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const bastion = { host: sshd.address, ...sshd.options };
const LOST = { reason: 'lost', retryable: false };
const bytesOf = (size) => Buffer.concat([...seededChunks(size)]);
const ignore = () => {};
t.jobs = 32;

/** Reads 200 KiB/s, so that 2 MiB outlast the default 5 s. A unix socket's buffers hide little of that, and TCP's all. */
async function startSlowTarget(
  t,
  { answers = false, tcp = false, bytesPerMs = 205, wrap = (socket) => socket } = {},
) {
  const path = join(tempDir(), 'slow.sock');
  let resolve;
  const received = new Promise((given) => (resolve = given));
  received.catch(ignore);
  const slowly = (socket) => {
    socket.on('data', (chunk) => {
      socket.pause();
      if (answers) socket.write('.');
      setTimeout(() => socket.resume(), chunk.length / bytesPerMs);
    });
    resolve(digestOf(socket).finally(() => socket.end()));
  };
  const { address } = await own(
    t,
    startTarget((socket) => slowly(wrap(socket)), tcp ? {} : { path }),
  );
  return { path: tcp ? address : path, received };
}

async function startStuckTarget(t) {
  const path = join(tempDir(), 'stuck.sock');
  await own(t, startTarget(ignore, { path }));
  return path;
}

const UPLOADS = {
  'was piped': (socket) => pipeline(seededStream(2 * MiB), socket),
  'was ended and destroyed': (socket) =>
    once(socket.end(bytesOf(2 * MiB)), 'finish').then(() => socket.destroy()),
  'was written and left open': (socket) => void socket.on('error', ignore).write(bytesOf(2 * MiB)),
};
for (const [how, upload] of Object.entries(UPLOADS)) {
  t.test(`close delivers to a slow target what ${how}`, async (t) => {
    const [pool, { path, received }] = [poolOf(t, sshd), await startSlowTarget(t)];
    await upload(await pool.dial(path));
    await pool.close();
    t.strictSame(await received, seededDigest(2 * MiB));
  });
}

t.test("so does a tunnel's, with writes that still wait in the socket", async (t) => {
  const [tunnel, { path, received }] = [await tunnelTo(t, sshd), await startSlowTarget(t)];
  const socket = await tunnel.dial(path);
  for (const chunk of seededChunks(4 * MiB)) socket.write(chunk);
  socket.end();
  await tunnel.close();
  t.strictSame(await received, seededDigest(4 * MiB));
});

for (const [how, upload] of Object.entries(UPLOADS)) {
  for (const tcp of [false, true]) {
    t.test(`a ${tcp ? 'TCP' : 'unix'} target that answers as it reads gets what ${how}`, async (t) => {
      const [pool, { path, received }] = [poolOf(t, sshd), await startSlowTarget(t, { answers: true, tcp })];
      const socket = (await pool.dial(path)).resume();
      await upload(socket);
      await pool.close();
      t.strictSame(await received, seededDigest(2 * MiB));
    });
  }
}

t.test('close delivers what waits in a socket from createSocket', async (t) => {
  const [pool, { path, received }] = [poolOf(t, sshd), await startSlowTarget(t, { bytesPerMs: 500 })];
  const socket = createSocket(pool).on('error', ignore).connect(path);
  await once(socket, 'connect');
  socket.end(bytesOf(7 * MiB));
  await pool.close();
  t.strictSame(await received, seededDigest(7 * MiB));
});

t.test("and what waits in TLS, though Dropbear's small window hides the backlog", async (t) => {
  const [psk, secure] = [randomBytes(16), { ciphers: 'PSK+HIGH', maxVersion: 'TLSv1.2' }];
  const server = { isServer: true, secureContext: createSecureContext(secure), pskCallback: () => psk };
  const wrap = (socket) => new TLSSocket(socket, server);
  const { path, received } = await startSlowTarget(t, { tcp: true, bytesPerMs: 800, wrap });
  const pool = poolOf(t, await own(t, startSshd({ flavour: 'dropbear' })));
  const client = { ...secure, checkServerIdentity: ignore, pskCallback: () => ({ psk, identity: 'test' }) };
  const socket = connectTls({ ...client, socket: await pool.dial(path) }).on('error', ignore);
  await once(socket.resume(), 'secureConnect');
  const bytes = bytesOf(12 * MiB);
  socket.write(bytes.subarray(0, 11 * MiB));
  socket.end(bytes.subarray(11 * MiB));
  await pool.close();
  t.strictSame(await received, seededDigest(12 * MiB));
});

t.test('to wait behind another upload on a slow link is no stall', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const [first, second] = [await startSlowTarget(t), await startSlowTarget(t)];
  const [ahead, behind] = [await tunnel.dial(first.path), await tunnel.dial(second.path)];
  relay.link.bytesPerSecond = 60_000;
  await once(ahead.on('error', ignore).end(bytesOf(1.75 * MiB)), 'finish');
  behind.on('error', ignore).end(bytesOf(MiB / 4));
  await tunnel.close();
  t.strictSame(await second.received, seededDigest(MiB / 4));
});

t.test('bytes that a corked socket holds are a loss', async (t) => {
  const pool = poolOf(t, sshd);
  const socket = await pool.dial(echo.address);
  socket.cork();
  socket.write('x');
  await fails(t, pool.close({ drainMs: 0 }), LOST);
});

t.test('an answered upload is no loss on a host that reports in large steps', async (t) => {
  const pool = poolOf(t, await own(t, startSshd({ flavour: 'dropbear', args: ['-W', String(MiB)] })));
  const socket = (await pool.dial(echo.address)).on('error', ignore).unref();
  socket.resume().write(bytesOf(MiB / 4));
  await until(() => socket.bytesRead === MiB / 4);
  await t.resolves(within(pool.close(), 'close'));
});

t.test('a busy client whose requests are answered is cut, and that is no loss', async (t) => {
  const pool = poolOf(t, sshd);
  const socket = (await pool.dial(echo.address)).on('error', ignore);
  socket.resume().write(bytesOf(MiB));
  await until(() => socket.bytesRead === MiB);
  socket.on('data', () => socket.write('x')).write('x');
  await t.resolves(within(pool.close(), 'close'));
});

t.test('the command exits 1 if it loses bytes', async (t) => {
  const [port, path] = [await freePort(), await startStuckTarget(t)];
  const command = tunnelpool(t, ['-F', sshConfig(...loginBlock('a', sshd)), '-L', `${port}:${path}`, 'a']);
  await command.waitFor(/: ready/);
  await once(connectTcp(port, '127.0.0.1').on('error', ignore).end(bytesOf(MiB)), 'finish');
  command.child.kill('SIGINT');
  await command.waitFor(/a: draining/);
  t.match(await command.stop(), { exitCode: 1, stderr: /all that was written/ });
});

t.test('a host that update removes delivers too', async (t) => {
  const [pool, { path, received }] = [poolOf(t, sshd), await startSlowTarget(t)];
  await pipeline(seededStream(2 * MiB), await pool.dial(path));
  pool.update([]);
  t.strictSame(await received, seededDigest(2 * MiB));
});

t.test('an on-demand pool cuts no upload to make room', async (t) => {
  const pool = createOnDemandPool({ maxHosts: 1, drainMs: 0, allowAddress: () => true });
  t.teardown(() => pool.close());
  const { path, received } = await startSlowTarget(t);
  await UPLOADS['was ended and destroyed'](await pool.host('a', bastion).dial(path));
  t.equal(await roundTrip(await pool.host('b', bastion).dial(echo.address)), 'hello');
  t.strictSame(await received, seededDigest(2 * MiB));
});

t.test('an upload with no end does not hold close up, and both say that it was cut', async (t) => {
  const [pool, { path }] = [poolOf(t, sshd), await startSlowTarget(t)];
  const piped = pipeline(seededStream(Infinity), await pool.dial(path)).catch((error) => error);
  isError(t, await pool.close().catch((error) => error), LOST);
  isError(t, await piped, { reason: 'closed' });
});

t.test('close gives up on a target that takes nothing more', async (t) => {
  const pool = poolOf(t, sshd);
  await UPLOADS['was ended and destroyed'](await pool.dial(await startStuckTarget(t)));
  isError(t, await pool.close().catch((error) => error), LOST, /all that was written to a socket/);
  t.same(
    pool.status().map(({ state }) => state),
    ['closed'],
  );
});

t.test("the caller's own drainMs holds, and the close says what it cost", async (t) => {
  const path = await startStuckTarget(t);
  const onDemand = createOnDemandPool({ allowAddress: () => true });
  const [tunnel, pool] = [await connect(sshd.address, sshd.options), poolOf(t, sshd, { drainMs: 50 })];
  const ends = new Map([
    [tunnel, () => tunnel.close({ drainMs: 50 })],
    [pool, () => pool.close()],
    [onDemand.host('a', bastion), () => onDemand.evict('a', { drainMs: 50 })],
  ]);
  for (const [dialer, end] of ends) {
    await pipeline(seededStream(MiB), (await dialer.dial(path)).on('error', ignore));
    await fails(t, end(), LOST);
  }
  t.same(onDemand.status(), []);
});

t.test('a tunnel that is lost in the middle of a drain rejects it', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  await UPLOADS['was ended and destroyed'](await tunnel.dial(await startStuckTarget(t)));
  const closing = tunnel.close();
  relay.reset();
  await fails(t, closing, LOST);
});

t.test('a second close that ends the wait lets the host confirm what it has passed on', async (t) => {
  const chatty = (socket) => {
    const timer = setInterval(() => socket.write('.'), 50);
    socket
      .resume()
      .on('error', ignore)
      .on('close', () => clearInterval(timer));
    t.teardown(() => clearInterval(timer));
  };
  const [pool, target] = [poolOf(t, sshd), await own(t, startTarget(chatty))];
  const socket = await pool.dial(target.address);
  socket.resume().write(bytesOf(MiB));
  const first = pool.close();
  await once(socket, 'error');
  // By now the first drain is past its own moment for confirmations.
  await sleep(1000);
  await t.resolves(Promise.all([first, pool.close({ drainMs: 0 })]));
});

t.test('where nobody awaits the drain, the state event tells of the loss', async (t) => {
  const pool = poolOf(t, sshd, { drainMs: 0 });
  await UPLOADS['was ended and destroyed'](await pool.dial(await startStuckTarget(t)));
  const closed = nextEvent(pool, 'state', { to: 'closed' });
  pool.update([]);
  isError(t, (await closed).error, LOST);
});

t.test('a request that was answered is no loss, even if the host has gone', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = createPool({ ...sshd.options, hosts: [relay.address] });
  const socket = (await pool.dial(echo.address)).on('error', ignore).unref();
  socket.write('x');
  await once(socket, 'data');
  relay.blackHole();
  await t.resolves(within(pool.close(), 'close'));
});

const ENDINGS = {
  close: (pool) => pool.close(),
  update: (pool) => pool.update([]),
  reconnect: (pool) => pool.reconnect('a'),
  evict: (pool) => pool.evict('a'),
};
for (const [name, end] of Object.entries(ENDINGS)) {
  t.test(`a command that ${name} cuts does not take half of its input for the whole`, async (t) => {
    const pool =
      name === 'evict'
        ? createOnDemandPool({ drainMs: 50, allowAddress: () => true })
        : poolOf(t, sshd, { hosts: named({ a: sshd }), drainMs: 50 });
    const file = join(sshd.dir, name);
    const { stdin, stdout, exited } = await pool
      .host('a', bastion)
      .spawn(`echo $$; cat > ${file}.part && mv ${file}.part ${file}`);
    const [pid] = await once(stdout, 'data');
    stdin.write('half');
    await until(() => statSync(`${file}.part`, { throwIfNoEntry: false })?.size === 4);
    await end(pool);
    isError(t, await rejection(exited), { reason: 'closed' });
    await until(() => !existsSync(`/proc/${Number(pid)}/fd/0`), 'the shell to end');
    t.notOk(existsSync(file));
  });
}

t.test('nor does one whose signal queues behind its input on a slow link', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const file = join(sshd.dir, 'slow');
  const { stdin, stdout, exited } = await tunnel.spawn(
    `echo $$; cat > ${file}.part && mv ${file}.part ${file}`,
  );
  const [pid] = await once(stdout, 'data');
  relay.link.bytesPerSecond = 200_000;
  pipeline(seededStream(Infinity), stdin).catch(ignore);
  await tunnel.close();
  isError(t, await rejection(exited), { reason: 'closed' });
  await until(() => !existsSync(`/proc/${Number(pid)}/fd/0`), 'the shell to end');
  t.notOk(existsSync(file));
});
