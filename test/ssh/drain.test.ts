// What a drain does about bytes that the host has yet to pass on, and about commands.
import { once } from 'node:events';
import { existsSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import t from 'tap';
import { connect, createOnDemandPool, createPool } from 'tunnelpool';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, MiB, named, own, poolOf, tunnelTo } from '../fixtures/scene.js';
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
t.jobs = 16;

/** Reads 200 KiB/s, so that 2 MiB outlast the default 5 s. A unix socket's buffers hide little of that. */
async function startSlowTarget(t, onData = ignore) {
  const path = join(tempDir(), 'slow.sock');
  let resolve;
  const received = new Promise((given) => (resolve = given));
  const slowly = (socket) => {
    socket.on('data', (chunk) => {
      onData(socket.pause());
      setTimeout(() => socket.resume(), chunk.length / 205);
    });
    resolve(digestOf(socket).finally(() => socket.end()));
  };
  await own(t, startTarget(slowly, { path }));
  return { path, received };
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

t.test('and to a target that answers as it reads', async (t) => {
  const { path, received } = await startSlowTarget(t, (socket) => socket.write('.'));
  const pool = poolOf(t, sshd);
  await pipeline(seededStream(2 * MiB), (await pool.dial(path)).resume());
  await pool.close();
  t.strictSame(await received, seededDigest(2 * MiB));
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
  const [pool, { path, received }] = [poolOf(t, sshd), await startSlowTarget(t)];
  received.catch(ignore);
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
