// Holds on every server: CI runs it on each flavour.
import { randomBytes } from 'node:crypto';
import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, MiB, named, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { rejection, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const tunnel = await tunnelTo(t, sshd);

t.test('gives the output and the exit code, and a failing command is no error', async (t) => {
  t.strictSame(await tunnel.exec('echo out; echo err >&2; exit 3'), {
    stdout: 'out\n',
    stderr: 'err\n',
    exitCode: 3,
    signal: null,
  });
  t.strictSame(await tunnel.exec('true'), { stdout: '', stderr: '', exitCode: 0, signal: null });
});

t.test('names the signal that killed the command', async (t) => {
  t.hasStrict(await tunnel.exec('kill -TERM $$'), { exitCode: null, signal: 'SIGTERM' });
});

t.test('feeds stdin, and closes it where there is none', async (t) => {
  const text = 'é€😀'.repeat(400_000);
  t.ok((await tunnel.exec('cat', { stdin: text })).stdout === text, 'characters survive packet bounds');
  t.equal((await tunnel.exec('wc -c', { stdin: Buffer.alloc(1000) })).stdout.trim(), '1000');
  t.equal((await within(tunnel.exec('cat'), 'cat')).stdout, '');
});

t.test("encoding: 'buffer' gives every byte as it is", async (t) => {
  const bytes = randomBytes(100_000);
  t.strictSame(await tunnel.exec("cat; printf '\\377' >&2", { stdin: bytes, encoding: 'buffer' }), {
    stdout: bytes,
    stderr: Buffer.of(255),
    exitCode: 0,
    signal: null,
  });
  await fails(
    t,
    tunnel.exec('true', { encoding: 'latin1' }),
    { reason: 'config' },
    /encoding must be "buffer"/,
  );
});

t.test('a command may leave its stdin unread', async (t) => {
  const result = await within(tunnel.exec('echo done', { stdin: Buffer.alloc(8 * MiB) }), 'the command');
  t.hasStrict(result, { stdout: 'done\n', exitCode: 0 });
});

t.test('much output on both streams arrives whole', async (t) => {
  const { stdout, stderr } = await tunnel.exec('head -c 3000000 /dev/zero >&2; head -c 3000000 /dev/zero');
  t.strictSame([stdout.length, stderr.length], [3_000_000, 3_000_000]);
});

t.test('output past maxBuffer is an error, which is 16 MiB by default', async (t) => {
  t.equal((await tunnel.exec('printf 12345', { maxBuffer: 5 })).stdout, '12345');
  const cases = { 'printf 123456': 5, 'yes >&2': 5, [`head -c ${16 * MiB + 1} /dev/zero`]: undefined };
  for (const [command, maxBuffer] of Object.entries(cases)) {
    const fresh = await tunnelTo(t, sshd);
    await fails(t, fresh.exec(command, { maxBuffer }), { retryable: false }, /maxBuffer/);
    await t.resolves(fresh.ping(), 'the tunnel lives on');
  }
});

t.test('a started command outlasts dialMs', async (t) => {
  const hasty = await tunnelTo(t, sshd, { deadlines: { dialMs: 1000 } });
  t.equal((await hasty.exec('sleep 1.5; echo done')).stdout, 'done\n');
});

t.test('a started command that times out is not retryable', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  await fails(t, tunnel.exec('sleep 20', { timeoutMs: 1500 }), { reason: 'timeout', retryable: false });
});

async function started(remote, options?) {
  const mark = join(tempDir(), 'started');
  const result = remote.exec(`echo partial; touch ${mark}; while echo; do sleep 0.1; done`, options);
  await until(() => existsSync(mark));
  // The host confirmed the command before it answers this.
  await remote.exec('true');
  return { result };
}

t.test("an abort rejects with the signal's reason", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const controller = new AbortController();
  const { result } = await started(tunnel, { signal: controller.signal });
  controller.abort('enough');
  t.equal(await rejection(result), 'enough');
  t.equal(await rejection(tunnel.exec('true', { signal: controller.signal })), 'enough');
});

t.test('a command whose tunnel is lost fails, and a pool does not run it again', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const remote = poolOf(t, sshd, { hosts: named({ a: relay }) }).host('a');
  const { result } = await started(remote);
  relay.reset();
  await fails(t, result, { reason: 'lost', retryable: false, host: 'a' });
  t.equal((await remote.exec('echo back')).stdout, 'back\n');
});

// When one command exits, Dropbear 2022.83 closes every session that has not yet been given its own.
t.test('a session that the host closes before its command starts costs only that command', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const gate = join(tempDir(), 'gate');
  const first = tunnel.exec(`touch ${gate}; while [ -e ${gate} ]; do sleep 0.05; done`);
  await until(() => existsSync(gate));
  await tunnel.ping();
  const { down, stalled } = relay.connections[0];
  down.hold();
  const second = tunnel.exec('true').catch((error) => t.type(error, TunnelError));
  await stalled;
  const before = down.received;
  rmSync(gate);
  await until(() => down.received > before);
  down.resume();
  await Promise.all([first, second]);
  // Dropbear runs a command whose session it has closed all the same, and each such exit may close the next session.
  const third = await until(() =>
    tunnel.exec('echo alive').catch((error) => {
      if (sshd.flavour !== 'dropbear' || !/gave no exit status/.test(error.message)) throw error;
    }),
  );
  t.equal(third.stdout, 'alive\n');
});
