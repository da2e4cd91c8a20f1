import { once } from 'node:events';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect, type TunnelError } from 'tunnelpool';
import { proxyCommand } from 'tunnelpool/ssh-config';
import { tempDir } from '../fixtures/processes.js';
import { isRunning, netcat } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { digestOf, readText, roundTrip, seededDigest, seededStream, startEcho } from '../fixtures/targets.js';
import { rejection, until } from '../fixtures/waits.js';

const sshd = await startSshd();
const echo = await startEcho();
t.teardown(() => Promise.all([sshd.close(), echo.close()]));

const anywhere = '127.0.0.1:22';
const pidIn = (file) => until(() => existsSync(file) && Number(readFileSync(file, 'utf8')), 'a pid');

t.test('carries a tunnel, and ends with it', async (t) => {
  const file = join(tempDir(), 'pid');
  const via = proxyCommand(`echo $$ > ${file}; exec ${netcat} %h %p`);
  const tunnel = await connect(sshd.address, { ...sshd.options, via });
  t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
  const pid = await pidIn(file);
  t.ok(isRunning(pid));
  await tunnel.close();
  await until(() => !isRunning(pid));
});

t.test('passes a large stream both ways, and a half-close', async (t) => {
  const socket = await proxyCommand('cat').dial(anywhere);
  seededStream(8 << 20).pipe(socket);
  t.same(await digestOf(socket), seededDigest(8 << 20));
});

t.test('expands %h, %p and %%, and refuses any other token at once', async (t) => {
  t.equal(await readText(await proxyCommand('echo %h %p 5%%').dial('[::1]:2222')), '::1 2222 5%\n');
  t.throws(() => proxyCommand('nc %x'), { reason: 'config', message: /unknown token %x/ });
  t.throws(() => proxyCommand(''), { reason: 'config' });
});

t.test('refuses a host that would be a flag or shell syntax', async (t) => {
  for (const host of ['a;b', '$(true)', '-v', 'a b', '`true`']) {
    await t.rejects(proxyCommand('echo %h').dial({ host, port: 22 }), { reason: 'config' }, host);
  }
  await t.rejects(proxyCommand('cat').dial('/run/x.sock'), { message: /not a unix socket/ });
});

t.test('an attempt fails with the exit status and stderr', async (t) => {
  const failures = {
    'echo token expired >&2; exit 3': /status 3.*token expired/,
    'no-such-program-here %h': /status 127.*not found/,
    'echo wrong zone >&2': /status 0.*wrong zone/,
    'kill -9 $$': /killed by SIGKILL/,
    'printf "a\\033[2Jb\\nc" >&2; exit 1': /a\\x1b\[2Jb; c/,
  };
  for (const [command, message] of Object.entries(failures)) {
    const attempt = connect(sshd.address, { ...sshd.options, via: proxyCommand(command) });
    t.match(await rejection(attempt), { reason: 'unreachable', message }, command);
  }
});

t.test('a command that hangs is ended, and the timeout tells what it said', async (t) => {
  const file = join(tempDir(), 'pid');
  const via = proxyCommand(`echo please log in first >&2; trap '' TERM; sleep 600 & echo $! > ${file}; wait`);
  const error = await rejection<TunnelError>(
    connect(sshd.address, { ...sshd.options, via, deadlines: { versionMs: 2000 } }),
  );
  t.match(error, { reason: 'timeout', phase: 'version', message: /please log in first/ });
  const grandchild = await pidIn(file);
  await until(() => !isRunning(grandchild));
});

t.test('a late reader gets every byte of a command that failed, and then the error', async (t) => {
  const file = join(tempDir(), 'pid');
  const socket = await proxyCommand(`echo $$ > ${file}; printf partial; exit 1`).dial(anywhere);
  const pid = await pidIn(file);
  await until(() => !existsSync(`/proc/${pid}`) && socket.readableLength > 0);
  let text = '';
  socket.on('data', (chunk) => (text += chunk));
  const [error] = await once(socket, 'error');
  t.equal(text, 'partial');
  t.match(error.message, /status 1/);
});

t.test('an aborted dial rejects with its reason', async (t) => {
  const controller = new AbortController();
  const dial = proxyCommand('cat').dial(anywhere, { signal: controller.signal });
  controller.abort('enough');
  t.equal(await rejection(dial), 'enough');
});
