// Names that only ssh's configuration, a dialer or the host interprets.
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import t from 'tap';
import { connect, createOnDemandPool, createPool } from 'tunnelpool';
import { proxyCommand, resolveHost } from 'tunnelpool/ssh-config';
import { tunnelpool } from '../fixtures/command.js';
import { fileWith, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { rejection } from '../fixtures/waits.js';

const [sshd, echo] = await Promise.all([startSshd({ flavour: 'openssh' }), startEcho()]);
t.teardown(() => Promise.all([sshd.close(), echo.close()]));

const NAMES = ['cloud/db/1', 'lxc:web', 'vsock%3', 'lxc:web.', '.host', 'db#2', 'a^b'];
const toSshd = `${netcat} ${sshd.host} ${sshd.port}`;
const logIn = async (host, options = undefined) => (await connect(await host, options)).close();

t.test('an alias, and the HostName behind a ProxyCommand, arrive as they do with ssh', async (t) => {
  for (const name of NAMES) {
    const [heard, known] = [fileWith(''), fileWith('')];
    const configFile = sshConfig(
      ...[`Host ${name}`, `User ${sshd.username}`, `IdentityFile ${sshd.userKey.path}`],
      ...[`UserKnownHostsFile ${known}`, 'StrictHostKeyChecking accept-new'],
      `ProxyCommand sh -c 'echo %n %h >> ${heard}; exec ${toSshd}'`,
    );
    await logIn(resolveHost(name, { configFile }));
    await promisify(execFile)('ssh', ['-F', configFile, '-o', 'StrictHostKeyChecking=yes', name, 'true']);
    t.equal(readFileSync(heard, 'utf8'), `${name} ${name}\n`.repeat(2), name);
  }
});

t.test('an alias takes a user and a port, and the command takes it too', async (t) => {
  const configFile = sshConfig(...loginBlock(NAMES.join(' '), sshd));
  for (const name of NAMES) {
    t.has(await resolveHost(`me@${name}:23`, { configFile }), { username: 'me', host: sshd.host, port: 23 });
  }
  t.match(await tunnelpool(t, ['check', '-F', configFile, 'cloud/db/1', 'lxc:web']).ended(), { exitCode: 0 });
});

t.test('a name that would not stay text is refused', async (t) => {
  const configFile = sshConfig('ProxyCommand false');
  for (const name of ['a/*', 'a?', '~a', '#a', 'a,b', 'a/../b', 'a:$b', 'a:\x1b', 'a!', 'db:', 'db:70000']) {
    await t.rejects(resolveHost(name, { configFile }), { reason: 'config' }, JSON.stringify(name));
  }
});

t.test('on Windows, a name that cmd.exe would change is refused', async (t) => {
  t.intercept(process, 'platform', { value: 'win32' });
  for (const host of ['a%PATH%', 'a^b']) {
    await t.rejects(proxyCommand('echo %h').dial({ host, port: 22 }), { message: /not a plain word/ }, host);
  }
});

t.test('a host needs a name for DNS, unless a dialer gets it', async (t) => {
  const { auth, hostKeys, username } = sshd.options;
  const login = { auth, hostKeys, username };
  const refusal = { reason: 'config', message: /is not a host name/ };
  const via = proxyCommand(`test %h = cloud/db/1 && exec ${toSshd}`);
  await t.resolves(logIn('cloud/db/1', { ...login, via }));
  await t.rejects(connect('cloud/db/1', login), refusal);
  await t.rejects(resolveHost('cloud/db/1', { configFile: sshConfig() }), refusal);

  const pool = createOnDemandPool({ via });
  t.teardown(() => pool.close());
  for (const entry of [{ host: 'cloud/db/1' }, { host: '[lxc:web]' }, { host: '127.0.0.1', jump: ['a/b'] }]) {
    await t.rejects(
      async () => pool.host('tenant', { ...login, ...entry }).dial(echo.address),
      refusal,
      "a stranger's",
    );
  }
});

t.test('a target reaches the host as it is written, without the white space around it', async (t) => {
  const host = await startSshd({ flavour: 'openssh', config: [`PermitOpen ${echo.address}`] });
  const pool = createPool({ hosts: [{ host: host.address, serves: ['svc/db'] }], ...host.options });
  t.teardown(() => pool.close({ drainMs: 0 }).then(() => host.close()));
  await t.rejects(pool.dial('svc/db:5432'), { reason: 'target-prohibited', message: /svc\/db:5432/ });
  for (const to of [`${echo.address} `, `\t${echo.address}\r\n`, { host: ' 127.0.0.1 ', port: echo.port }]) {
    t.equal(await roundTrip(await pool.dial(to)), 'hello');
  }
  for (const to of ['a b:80', 'a:b:80', 'me@db:80', { host: 'db:80', port: 80 }, { host: '/a', port: 80 }]) {
    await t.rejects(pool.dial(to), { reason: 'config' });
  }
});

t.test(
  'a colon in a user may start a password, so the error shows none and names the other way',
  async (t) => {
    const configFile = sshConfig('Host node', 'ProxyJump ann:db1@gate:23');
    const { stderr } = await tunnelpool(t, ['check', '-F', configFile, 'ann:db1@gate']).ended();
    const { message } = await rejection<Error>(connect('ann:db1@gate'));
    t.match([stderr, message], [/password.* -l /, /password.* username/]);
    t.notMatch(stderr + message, 'db1');
    t.has(await resolveHost('gate', { configFile, options: ['User=ann:db1'] }), { username: 'ann:db1' });
    t.has((await resolveHost('node', { configFile })).jump, [
      { username: 'ann:db1', host: 'gate', port: 23 },
    ]);
  },
);
