import { readFileSync } from 'node:fs';
import { connect } from 'node:net';
import t from 'tap';
import { echoed } from '../../fixtures/keepers.js';
import { own } from '../../fixtures/scene.js';
import { until } from '../../fixtures/waits.js';
import { echoThrough, tunnelpool, tunnelpoolOnTerminal } from '../../fixtures/command.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { childrenOf } from '../../fixtures/processes.js';
import { fileWith, hostBlock, loginBlock, netcat, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';

const key = makeKey({ passphrase: 'open sesame' });
const [sshd, twoFactor, echo] = await Promise.all([
  startSshd({ authorizedKeys: [key.publicKey] }),
  startSshd({
    flavour: 'openssh',
    password: 'code-493817',
    keyboardInteractive: true,
    config: ['AuthenticationMethods publickey,keyboard-interactive'],
  }),
  startEcho(),
]);
t.teardown(() => Promise.all([sshd.close(), twoFactor.close(), echo.close()]));

const config = [
  '-F',
  sshConfig(...hostBlock('a b', sshd, `IdentityFile ${key.path}`), ...loginBlock('vault', twoFactor)),
];

t.test('asks for a passphrase once, unseen, for all destinations and reconnects', async (t) => {
  const port = await freePort();
  const command = await tunnelpoolOnTerminal(t, [...config, '-L', `${port}:${echo.address}`, 'a', 'b']);
  await command.waitFor(/Passphrase for/);
  command.child.stdin.write('a slip\r');
  await command.waitFor(/Passphrase for/, 2);
  command.child.stdin.write('open sesamx\x7fe\r');
  await command.waitFor(/: ready/, 2);
  await sshd.restart();
  await command.waitFor(/: ready/, 4);
  t.equal(await echoThrough(port), 'hello');

  command.child.stdin.write('\x03');
  const { exitCode, stdout } = await command.ended();
  t.equal(exitCode, 0, 'Ctrl-C works again after the prompt');
  t.equal(stdout.match(/Passphrase for/g).length, 2);
  t.equal(stdout.match(/Wrong passphrase/g).length, 1);
  t.match(stdout, /Passphrase for.*\s+Wrong passphrase. Try again.\s+Passphrase for/);
  t.notMatch(stdout, /slip|sesam/);
});

t.test('asks for a code, and names the host that wants it', async (t) => {
  const command = await tunnelpoolOnTerminal(t, ['check', ...config, 'vault']);
  await command.waitFor(/\(vault\) Password: /);
  command.child.stdin.write('code-493817\r');
  const { exitCode, stdout } = await command.ended();
  t.equal(exitCode, 0);
  t.notMatch(stdout, '493817');
});

t.test('Ctrl-C at a prompt ends the command, and Ctrl-D skips the key', async (t) => {
  for (const [args, keystroke, exitCode] of [
    [['a'], '\x03', 0],
    [['check', 'a'], '\x03', 130],
    [['check', 'a'], '\x04', 1],
  ]) {
    const command = await tunnelpoolOnTerminal(t, [...args, ...config]);
    await command.waitFor(/Passphrase for/);
    command.child.stdin.write(keystroke);
    t.equal((await command.ended()).exitCode, exitCode);
  }
});

t.test('asks nothing without a terminal, or in BatchMode', async (t) => {
  const args = ['check', ...config, 'a', 'vault'];
  for (const command of [
    tunnelpool(t, args),
    await tunnelpoolOnTerminal(t, [...args, '-o', 'BatchMode=yes']),
  ]) {
    t.equal((await command.ended()).exitCode, 1);
    t.match(command.output(), /is encrypted/);
    t.equal(command.output().match(/failed: auth/g).length, 2);
    t.notMatch(command.output(), /Passphrase for|\(vault\) Password:/);
  }
});

t.test('SIGHUP on a terminal drains, and then ends it', async (t) => {
  const login = ['-F', sshConfig(...loginBlock('node', sshd)), 'node'];
  const command = await tunnelpoolOnTerminal(t, ['-L', `0:${echo.address}`, ...login]);
  await command.waitFor(/node: ready/);
  process.kill(childrenOf(command.child)[0], 'SIGHUP');
  t.match(await command.ended(), { exitCode: 129, stdout: /SIGHUP: open connections have[^]*node: closed/ });
});

t.test('asks for a password, unless PasswordAuthentication is off', async (t) => {
  const host = await startSshd({
    flavour: 'openssh',
    password: 'plain',
    config: ['PubkeyAuthentication no'],
  });
  t.teardown(() => host.close());
  const args = ['check', '-F', sshConfig(...loginBlock('node', host)), 'node', '-o'];
  const asking = await tunnelpoolOnTerminal(t, [...args, 'PasswordAuthentication=yes']);
  await asking.waitFor(/Password for/);
  t.notMatch(asking.output(), /Try again/);
  asking.child.stdin.write('a slip\r');
  await asking.waitFor(/not accepted. Try again.\s+\(node\) Password for/);
  asking.child.stdin.write('plain\r');
  t.equal((await asking.ended()).exitCode, 0);
  const quiet = await tunnelpoolOnTerminal(t, [...args, 'PasswordAuthentication=no']);
  t.equal((await quiet.ended()).exitCode, 1);
  t.notMatch(quiet.output(), /Password for/);
});

t.test('with its log in a file, it outlives the terminal, and asks that nothing more', async (t) => {
  const host = await own(t, startSshd({ flavour: 'openssh', password: 'plain' }));
  const [port, log] = [await freePort(), fileWith('')];
  const logged = (pattern) => until(() => pattern.exec(readFileSync(log, 'utf8'))?.[0]);
  const lines = hostBlock('node', host, `ProxyCommand ${netcat} %h %p`);
  const args = ['-F', sshConfig(...lines), '-L', `${port}:${echo.address}`, 'node'];
  const command = await tunnelpoolOnTerminal(t, args, log);
  await command.waitFor(/Password for/);
  command.child.stdin.write('plain\r');
  await logged(/node: ready/);
  const socket = connect(port, '127.0.0.1').on('error', () => {});
  t.teardown(() => socket.destroy());
  await echoed(socket);

  const [pid] = childrenOf(command.child);
  command.child.kill('SIGKILL');
  await command.ended();
  await logged(/reload done/);
  t.match(await logged(/could not log in anew.*/), /keeps its earlier login.*terminal has closed/);
  // A shell passes the hang-up on to the whole job.
  process.kill(-pid, 'SIGHUP');
  await logged(/reload done[^]*Z reload /);
  t.equal(await echoed(socket), 'x');
  t.notMatch(host.log(), /Failed password/);
});
