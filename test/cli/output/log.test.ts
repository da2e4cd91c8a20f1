// What the command says, and what it leaves unsaid.
import { once } from 'node:events';
import { mkdirSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { curl, echoThrough, tunnelpool } from '../../fixtures/command.js';
import { freePort } from '../../fixtures/listen.js';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';

const [sshd, echo] = await Promise.all([startSshd({ flavour: 'openssh' }), startEcho()]);
t.teardown(() => Promise.all([sshd.close(), echo.close()]));
const node = ['-F', sshConfig(...loginBlock('node', sshd))];

t.test(
  'one line tells of a remote port that a replaced tunnel still holds, and /readyz follows',
  async (t) => {
    const relay = await startRelay(sshd);
    t.teardown(() => relay.close());
    const [local, remote, status] = [await freePort(), await freePort(), await freePort()];
    const forwards = ['-L', `${local}:${echo.address}`, '-R', `${remote}:${echo.address}`];
    const command = tunnelpool(t, [...node, ...forwards, '--status', `${status}`, `node:${relay.port}`]);
    const readyz = () => curl('-w', '%{http_code}', `http://127.0.0.1:${status}/readyz`);
    await command.waitFor(/: listening on localhost/);

    relay.forget();
    t.equal(await echoThrough(local), 'hello', 'a dial replaces the silent tunnel');
    await command.waitFor(/refused to listen/);
    t.match(await readyz(), /^no destination listens for -R[^]*503$/);

    relay.connections[0].resume();
    await command.waitFor(/: listening on localhost/, 2);
    t.equal(await echoThrough(remote), 'hello');
    t.match(await readyz(), /200$/);
    const { stderr } = await command.stop();
    t.equal(stderr.match(/refused to listen/g).length, 1);
    t.match(stderr, /^(\d{4}-\S+Z .*\n)+$/, 'every line is a line of the log');
  },
);

t.test('a process warning is one line of the log, and -q hushes it', async (t) => {
  const preload = join(tempDir(), 'warn.cjs');
  const warn = "process.emitWarning('two\\nlines', { type: 'TunnelpoolWarning', detail: 'a stack' })";
  // tap's module loader has a thread of its own, which runs the preload too.
  writeFileSync(
    preload,
    `if (require('worker_threads').isMainThread) process.once('beforeExit', () => ${warn});`,
  );
  const stderrOf = async (...flags) => {
    const env = { NODE_OPTIONS: `--require "${preload}"` };
    return (await tunnelpool(t, ['check', ...flags, ...node, 'node'], env).ended()).stderr;
  };
  t.match(await stderrOf(), /^\S+Z warning: two\\u000alines\n$/);
  t.equal(await stderrOf('-q'), '');
});

t.test('-q also hushes what is found while the configuration is read', async (t) => {
  const env = { HOME: tempDir(), PATH: tempDir() };
  mkdirSync(join(env.HOME, '.ssh'));
  writeFileSync(join(env.HOME, '.ssh', 'config'), '');
  const args = ['-i', sshd.userKey.path, `127.0.0.1:${await freePort()}`];
  t.match((await tunnelpool(t, ['check', ...args], env).ended()).stderr, /config is not read/);
  t.equal((await tunnelpool(t, ['check', '-q', ...args], env).ended()).stderr, '');
});

t.test('a client that leaves during its dial is no failure', async (t) => {
  const port = await freePort();
  const command = tunnelpool(t, [...node, '-D', `${port}`, `node:${await freePort()}`]);
  await command.waitFor(/backoff/);
  const client = connect(port, '127.0.0.1');
  client.write(Buffer.of(5, 1, 0, 5, 1, 0, 1, 127, 0, 0, 1, echo.port >> 8, echo.port & 0xff));
  await once(client, 'data');
  client.resetAndDestroy();
  t.notMatch((await command.stop()).stderr, /dial to/);
});
