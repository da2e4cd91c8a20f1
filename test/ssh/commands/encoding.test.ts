// Bytes that are no UTF-8, and text that has no UTF-8.
import t from 'tap';
import { fails, named, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';

const sshd = await own(t, startSshd());
const tunnel = await tunnelTo(t, sshd);

t.test('stdout that is not UTF-8 is an error, which carries the whole result', async (t) => {
  const stdin = Buffer.from(Array.from({ length: 1000 }, (_, index) => index % 256));
  for (const remote of [tunnel, poolOf(t, sshd, { hosts: named({ a: sshd }) }).host('a')]) {
    const result = { stdout: stdin, stderr: Buffer.from('note\n'), exitCode: 3, signal: null };
    const fields = { reason: 'config', option: 'encoding', retryable: false, ...result };
    await fails(t, remote.exec('cat; echo note >&2; exit 3', { stdin }), fields, /encoding: 'buffer'/);
  }
  const cut = Buffer.from('a€').subarray(0, -1);
  await fails(t, tunnel.exec('cat', { stdin: cut }), { stdout: cut, exitCode: 0 });
});

t.test('any text comes back as it is', async (t) => {
  const stdin = '\ufeff\0\ufffd😀\r\n';
  t.equal((await tunnel.exec('cat', { stdin })).stdout, stdin);
});

t.test("bad bytes are replaced in stderr, and in stdout under encoding: 'utf8'", async (t) => {
  t.hasStrict(await tunnel.exec("printf 'a\\377' >&2"), { stderr: 'a\ufffd', exitCode: 0 });
  t.hasStrict(await tunnel.exec("printf 'a\\377'", { encoding: 'utf8' }), { stdout: 'a\ufffd', exitCode: 0 });
});

t.test('half of a character is not sent as another', async (t) => {
  const half = '😀'.slice(0, 1);
  await fails(t, tunnel.exec(`echo ${half}`), { reason: 'config', option: 'command' });
  await fails(t, tunnel.spawn(`echo ${half}`), { reason: 'config', option: 'command' });
  await fails(t, tunnel.exec('cat', { stdin: half }), { reason: 'config', option: 'stdin' });
});
