// Holds on every server.
import { AsyncLocalStorage } from 'node:async_hooks';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { finished, pipeline } from 'node:stream/promises';
import t from 'tap';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, MiB, named, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { startSshd } from '../../fixtures/sshd.js';
import { rejection, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const tunnel = await tunnelTo(t, sshd);
const exitedWith = (exitCode, signal = null) => ({ exitCode, signal });

/** Waits until `count` has stood still for many round trips, and gives it. */
async function standstill(tunnel, count) {
  for (let still = 0, last; ; last = count()) {
    await tunnel.ping();
    still = count() === last ? still + 1 : 0;
    if (still === 50) return last;
  }
}

t.test('streams bytes both ways while the command runs', async (t) => {
  const { stdin, stdout, stderr, exited } = await tunnel.spawn('cat; echo done >&2; exit 3');
  stdin.write('first');
  await once(stdout, 'readable');
  t.equal(String(stdout.read()), 'first');
  const bytes = randomBytes(8 * MiB);
  const [echoed] = await Promise.all([buffer(stdout), pipeline(Readable.from([bytes]), stdin)]);
  t.ok(echoed.equals(bytes));
  t.equal(await text(stderr), 'done\n');
  t.strictSame(await exited, exitedWith(3));
});

t.test('exited needs no reader for 1 MiB, which can be read after the tunnel has closed', async (t) => {
  const narrow = await tunnelTo(t, sshd, { limits: { windowBytes: 64 * 1024 } });
  const command = await narrow.spawn(`head -c ${MiB} /dev/zero; head -c ${MiB} /dev/zero >&2`);
  t.strictSame(await within(command.exited, 'the exit'), exitedWith(0));
  await narrow.close();
  for (const name of ['stdout', 'stderr']) t.equal((await buffer(command[name])).length, MiB, name);
});

for (const [name, redirect] of Object.entries({ stdout: '', stderr: '>&2' })) {
  t.test(`unread ${name} holds the command back, and nothing else, and none of it is lost`, async (t) => {
    const relay = await own(t, startRelay(sshd));
    const tunnel = await tunnelTo(t, sshd, { address: relay.address, limits: { windowBytes: MiB } });
    const command = await tunnel.spawn(`head -c ${16 * MiB} /dev/zero ${redirect}`);
    const { down } = relay.connections[0];
    await until(() => down.received > MiB);
    t.ok((await standstill(tunnel, () => down.received >> 16)) << 16 < 3 * MiB);
    t.equal((await tunnel.exec('echo other')).stdout, 'other\n');
    const both = await Promise.all([buffer(command.stdout), buffer(command.stderr)]);
    t.equal(both[name === 'stdout' ? 0 : 1].length, 16 * MiB);
    t.strictSame(await command.exited, exitedWith(0));
  });
}

t.test('a command that does not read holds back the writer of its stdin', async (t) => {
  const gate = join(tempDir(), 'gate');
  const command = await tunnel.spawn(`until [ -e ${gate} ]; do sleep 0.05; done; wc -c`);
  let made = 0;
  const source = function* () {
    for (; made < 16 * MiB; made += MiB / 16) yield Buffer.alloc(MiB / 16);
  };
  const sent = pipeline(source, command.stdin);
  t.ok((await standstill(tunnel, () => made)) < 4 * MiB);
  await tunnel.exec(`touch ${gate}; sleep 0.5`);
  await sent;
  t.equal(Number(await text(command.stdout)), 16 * MiB);
});

t.test('a stderr that nobody takes does not stall the reader of stdout', async (t) => {
  const command = await tunnel.spawn(`head -c ${20 * MiB} /dev/zero >&2; echo done`);
  t.equal(await within(text(command.stdout), 'stdout'), 'done\n');
  t.strictSame(await command.exited, exitedWith(0));
  await fails(t, text(command.stderr), { reason: 'overloaded' }, /stderr was dropped/);
});

t.test('kill sends SIGTERM, or the signal that it is given', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  for (const [given, signal] of [
    [undefined, 'SIGTERM'],
    ['SIGKILL', 'SIGKILL'],
    ['INT', 'SIGINT'],
  ]) {
    const command = await tunnel.spawn('echo up; exec sleep 600');
    await once(command.stdout, 'data');
    command.kill(given);
    t.strictSame(await within(command.exited, signal), exitedWith(null, signal));
    t.doesNotThrow(() => command.kill(), 'a late one does nothing');
  }
});

t.test('a command that is killed while its output is held back still exits', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const command = await tunnel.spawn('exec yes');
  const { down } = relay.connections[0];
  await until(() => down.received > MiB);
  await standstill(tunnel, () => down.received >> 16);
  command.kill();
  t.strictSame(await within(command.exited, 'the exit'), exitedWith(null, 'SIGTERM'));
});

t.test('a reader that leaves stdout stops the command', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const leave = async (line) => {
    const { stdout, exited } = await tunnel.spawn(line);
    await once(stdout, 'data');
    stdout.destroy();
    return exited;
  };
  t.strictSame(await within(leave('exec yes'), 'the exit'), exitedWith(null, 'SIGTERM'));
  await fails(t, leave("trap '' TERM; echo up; exec cat"), { reason: 'closed' }, /stdout was destroyed/);
});

t.test('a source that fails gives the command up, and a plain destroy ends its input', async (t) => {
  const cut = await tunnel.spawn('exec cat');
  const cause = new Error('the disk failed');
  const source = function* () {
    yield 'half';
    throw cause;
  };
  t.equal(await rejection(pipeline(source, cut.stdin)), cause);
  await fails(t, cut.exited, { reason: 'closed', cause }, /stdin was destroyed/);
  await fails(t, text(cut.stdout), { reason: 'closed' });
  const ended = await (await tunnelTo(t, sshd)).spawn('cat');
  ended.stdin.destroy();
  t.strictSame(await within(ended.exited, 'cat'), exitedWith(0));
});

t.test('input that the command did not take fails stdin alone', async (t) => {
  const command = await (await tunnelTo(t, sshd)).spawn('head -c 1 > /dev/null; echo done');
  const written = new Promise((resolve) => command.stdin.write(Buffer.alloc(64 * MiB), resolve));
  await fails(t, finished(command.stdin), { code: 'EPIPE', retryable: false });
  t.has(await written, { code: 'EPIPE' });
  t.strictSame([await text(command.stdout), await command.exited], ['done\n', exitedWith(0)]);
});

t.test('a cut is an error on every stream, even for a reader that comes late', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }) });
  const command = await pool.host('a').spawn('echo half >&2; echo half; exec cat');
  await once(command.stdout, 'data');
  t.equal(pool.status()[0].sockets, 1);
  command.stdout.on('end', () => t.fail('an end'));
  relay.reset();
  const lost = { reason: 'lost', retryable: false, host: 'a' };
  for (const name of ['stdout', 'stdin']) await fails(t, finished(command[name]), lost);
  await fails(t, text(command.stderr), lost);
  await fails(t, command.exited, lost);
  t.equal(pool.status()[0].sockets, 0);
});

t.test('signal and timeoutMs hold for the whole life of the command', async (t) => {
  const controller = new AbortController();
  const aborted = await (await tunnelTo(t, sshd)).spawn('exec cat', { signal: controller.signal });
  controller.abort();
  t.equal(await rejection(aborted.exited), controller.signal.reason);
  t.equal(await rejection(text(aborted.stdout)), controller.signal.reason);
  const late = await (await tunnelTo(t, sshd)).spawn('exec cat', { timeoutMs: 1500 });
  await fails(t, text(late.stdout), { reason: 'timeout', retryable: false }, /did not end within 1.5 s/);
});

t.test('a drain waits for a command', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const command = await tunnel.spawn('cat');
  const closed = tunnel.close({ drainMs: NEVER_MS });
  command.stdin.end('last words');
  t.equal(await text(command.stdout), 'last words');
  await within(closed, 'the drain');
});

t.test("listeners run in the caller's context, and one that throws costs only its command", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const storage = new AsyncLocalStorage();
  const command = await storage.run('mine', () => tunnel.spawn('exec cat'));
  command.stdout.on('data', () => {
    throw new Error(storage.getStore());
  });
  await tunnel.ping();
  command.stdin.write('x');
  t.equal((await rejection(command.exited)).message, 'mine');
  await t.resolves(tunnel.ping());
});

t.test('a listener that throws at the end of stdout leaves no stream waiting', async (t) => {
  const { stdin, stdout, stderr, exited } = await (await tunnelTo(t, sshd)).spawn('read line');
  const mine = new Error('mine');
  stdout.once('readable', () => {
    throw mine;
  });
  stdin.write('go\n');
  t.strictSame(await exited, exitedWith(0));
  for (const stream of [stdout, stderr, stdin]) t.equal(await rejection(finished(stream)), mine);
});

t.test('bad arguments are refused by name, and nothing runs', async (t) => {
  const mark = join(tempDir(), 'ran');
  await fails(t, tunnel.spawn(''), { reason: 'config' }, /command/);
  await fails(t, tunnel.spawn('touch', [mark]), { reason: 'config' }, /no array of arguments/);
  await fails(t, tunnel.spawn(`touch ${mark}`, { stdin: 'x' }), { reason: 'config' }, /"stdin"/);
  const command = await (await tunnelTo(t, sshd)).spawn('cat');
  for (const signal of ['SIGSTOP', 9, '']) t.throws(() => command.kill(signal), { reason: 'config' });
  command.stdin.end();
  t.strictSame(await command.exited, exitedWith(0));
  t.notOk(existsSync(mark));
});

t.test('a cut command that nobody watches crashes nothing', async (t) => {
  const body = `
    const tunnel = await connect(input.host, login);
    const { stdin } = await tunnel.spawn('echo out; echo err >&2; exec sleep 5');
    stdin.write(Buffer.alloc(2 ** 23));
    await tunnel.close({ drainMs: 0 });`;
  t.strictSame(await runScript(sshd, body, { host: sshd.address }).ended(), {
    code: 0,
    stdout: '',
    stderr: '',
  });
});
