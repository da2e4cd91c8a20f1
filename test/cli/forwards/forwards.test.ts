import { statSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { curl, echoThrough, tunnelpool } from '../../fixtures/command.js';
import { freePort } from '../../fixtures/listen.js';
import { hasIpv6, needs } from '../../fixtures/needs.js';
import { tempDir } from '../../fixtures/processes.js';
import { own } from '../../fixtures/scene.js';
import { fileWith, loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho, startHttp } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const sshd = await startSshd({ flavour: 'openssh' });
const folder = tempDir();
const [echo, echoPath, web] = await Promise.all([
  startEcho(),
  startEcho({ path: join(folder, 'echo') }),
  startHttp(),
]);
t.teardown(() => Promise.all([sshd, echo, echoPath, web].map((server) => server.close())));

const node = (...extra) => ['-F', sshConfig(...loginBlock('node', sshd, ...extra)), 'node'];
const ports = (count) => Promise.all(Array.from({ length: count }, () => freePort()));
const url = `http://${web.address}/x`;

t.test('an autossh line works as it stands, and again after the host restarts', needs.ipv6, async (t) => {
  const [local, remote, socks] = await ports(3);
  const line = `-M 0 -NT -F ${sshConfig()} -o ExitOnForwardFailure=yes -o ServerAliveInterval=30 -oServerAliveCountMax=3
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes -o TCPKeepAlive=yes -o ControlPath=none
    -i ${sshd.userKey.path} -L${local}:${echo.address} ${sshd.username}@127.0.0.1 -p ${sshd.port}
    -R ${remote}:${echo.address} -D ${socks}`;
  const command = tunnelpool(t, line.split(/\s+/));
  await command.waitFor(/: listening on localhost/);
  t.equal(await echoThrough({ host: '::1', port: local }), 'hello', 'localhost is both loopback addresses');
  t.equal(await echoThrough(remote), 'hello');
  t.equal(await curl('--socks5-hostname', `127.0.0.1:${socks}`, url), 'hello from /x');

  await sshd.restart();
  await command.waitFor(/: ready\n/, 2);
  t.equal(await echoThrough(local), 'hello');
  t.equal(await until(() => echoThrough(remote).catch(() => '')), 'hello');
  t.match(command.output(), /Z \S+@127\.0\.0\.1: backoff, next attempt in \d+ ms: \S.*\n/);
  t.match(await command.stop(), { exitCode: 0, stdout: /^$/ });
});

t.test(
  'forwards unix sockets, IPv6 and a port that the host picks, and serves HTTP CONNECT',
  needs.ipv6,
  async (t) => {
    const echo6 = await own(t, startEcho({ host: '::1' }));
    const [toPath, six, proxy] = await ports(3);
    const [here, there] = [join(folder, 'here'), join(folder, 'there')];
    const command = tunnelpool(t, [
      ...[
        '-L',
        `${here}:${echo.address}`,
        '-L',
        `${toPath}:${echoPath.address}`,
        '-L',
        `[::1]:${six}:${echo6.address}`,
      ],
      ...[
        '-R',
        `${there}:${echoPath.address}`,
        '-R',
        `127.0.0.1:0:${echo6.address}`,
        `--http-connect=${proxy}`,
        ...node(),
      ],
    ]);
    const [, picked] = await command.waitFor(/node: listening on 127.0.0.1:(\d+)/);
    await command.waitFor(/node: listening on \//);
    for (const at of [here, toPath, { host: '::1', port: six }, there, Number(picked)]) {
      t.equal(await echoThrough(at), 'hello', JSON.stringify(at));
    }
    t.equal(statSync(here).mode & 0o777, 0o600, 'as in ssh, only its owner may use the socket');
    t.equal(await curl('-p', '-x', `http://127.0.0.1:${proxy}`, url), 'hello from /x');
    await command.stop();
    t.notOk(statSync(here, { throwIfNoEntry: false }), 'the socket is removed');
  },
);

t.test('-R with only a port is a SOCKS proxy on the host, limited by PermitRemoteOpen', async (t) => {
  const [port] = await ports(1);
  const command = tunnelpool(t, ['-R', String(port), ...node(`PermitRemoteOpen ${web.address}`)]);
  await command.waitFor(/SOCKS5 proxy/);
  t.equal(await curl('--socks5', `127.0.0.1:${port}`, url), 'hello from /x');
  await t.rejects(curl('--socks5', `127.0.0.1:${port}`, `http://${echo.address}`), {
    message: /SOCKS5.*\(2\)/,
  });
  await command.stop();

  await tunnelpool(t, ['-R', String(port), ...node('PermitRemoteOpen none')]).waitFor(/SOCKS5 proxy/);
  await t.rejects(curl('--socks5', `127.0.0.1:${port}`, url), { message: /SOCKS5.*\(2\)/ });
});

t.test('PermitRemoteOpen may spell a name with capitals', async (t) => {
  const [port] = await ports(1);
  const target = `LocalHost:${web.port}`;
  await tunnelpool(t, ['-R', String(port), ...node(`PermitRemoteOpen ${target}`)]).waitFor(/SOCKS5 proxy/);
  t.equal(await curl('--socks5-hostname', `127.0.0.1:${port}`, `http://${target}/x`), 'hello from /x');
});

t.test('opens the forwards of the configuration, unless ClearAllForwardings is set', async (t) => {
  const [local, toPath, remote, socks] = await ports(4);
  const args = node(
    ...[`LocalForward ${local} ${echo.address}`, `LocalForward ${toPath} ${echoPath.address}`],
    ...[`RemoteForward ${remote} ${echo.address}`, `DynamicForward ${socks}`],
  );
  const command = tunnelpool(t, ['-L', `${local}:${echo.address}`, ...args]);
  await command.waitFor(/node: listening/);
  for (const port of [local, toPath, remote]) t.equal(await echoThrough(port), 'hello');
  t.equal(await curl('--socks5', `127.0.0.1:${socks}`, url), 'hello from /x');
  await command.stop();

  const cleared = tunnelpool(t, ['-o', 'ClearAllForwardings=yes', '-D', String(socks), ...args]);
  await cleared.waitFor(/node: ready/);
  t.match(cleared.output(), /nothing is forwarded/);
});

t.test('a busy port is a clear error, before anything logs in', async (t) => {
  const logged = sshd.log().match(/Connection from/g).length;
  for (const flags of [
    ['-L', `${echo.port}:db:5432`],
    ['--status', String(echo.port)],
  ]) {
    const { exitCode, stderr } = await tunnelpool(t, [...flags, ...node()]).ended();
    t.equal(exitCode, 1);
    t.match(stderr, new RegExp(`tunnelpool: ${flags[0]}.*127.0.0.1:${echo.port}.*already in use`));
  }
  t.equal(sshd.log().match(/Connection from/g).length, logged);
});

t.test('a busy port on the host is asked for again, or ends the command if so told', async (t) => {
  const squatter = await startEcho({ port: await freePort() });
  const args = ['-R', `127.0.0.1:${squatter.port}:${web.address}`, ...node()];
  const squatter6 = hasIpv6 ? await startEcho({ host: '::1', port: squatter.port }) : undefined;
  t.match(await tunnelpool(t, ['-o', 'ExitOnForwardFailure=yes', ...args]).ended(), {
    exitCode: 1,
    stderr: /tunnelpool: -R 127/,
  });
  const command = tunnelpool(t, args);
  await command.waitFor(/will be asked for again/);
  await Promise.all([squatter.close(), squatter6?.close()]);
  await command.waitFor(/node: listening/);
  t.equal(await curl(`http://${squatter.address}/y`), 'hello from /y');
});

t.test('a proxy off loopback needs --insecure-open-proxy', async (t) => {
  for (const flags of [
    ['-D', '*:0'],
    ['-g', '--http-connect', '0'],
    ['-R', '*:0'],
  ]) {
    const outcome = await tunnelpool(t, [...flags, ...node()]).ended();
    t.match(outcome, { exitCode: 2, stderr: /add --insecure-open-proxy/ }, flags.join(' '));
  }
  // This sshd has no GatewayPorts, so it binds loopback all the same.
  const allowed = tunnelpool(t, ['-R', '*:0', '--insecure-open-proxy', ...node()]);
  const [, port] = await allowed.waitFor(/listening on 0\.0\.0\.0:(\d+)/);
  t.equal(await curl('--socks5', `127.0.0.1:${port}`, url), 'hello from /x');
  await allowed.stop();
});

t.test('without ssh the flags alone work, through a jump host too', async (t) => {
  const [port] = await ports(1);
  const env = { PATH: tempDir() };
  const command = tunnelpool(
    t,
    [
      ...[
        '-i',
        sshd.userKey.path,
        '-o',
        `UserKnownHostsFile=${sshd.dir}/known_hosts`,
        '-o',
        'GlobalKnownHostsFile=none',
      ],
      ...[
        '-J',
        `${sshd.username}@${sshd.address}`,
        '-L',
        `${port}:${echo.address}`,
        `ssh://${sshd.username}@${sshd.address}`,
      ],
    ],
    env,
  );
  await command.waitFor(/: ready/);
  t.equal(await echoThrough(port), 'hello');
  t.match(await tunnelpool(t, ['-F', fileWith(''), 'db'], env).ended(), {
    exitCode: 2,
    stderr: /-F .* needs ssh/,
  });
});
