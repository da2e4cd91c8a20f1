// SIGHUP under a service manager, while clients keep connecting.
import { once } from 'node:events';
import { appendFileSync, existsSync, renameSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { echoThrough, tunnelpool } from '../fixtures/command.js';
import { signKey } from '../fixtures/host-certificates.js';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { own } from '../fixtures/scene.js';
import { fileWith, hostBlock, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText, startEcho, startTarget } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const authority = makeKey();
const [sshd, other, echo, greeter] = await Promise.all([
  own(t, startSshd({ flavour: 'openssh', config: [`TrustedUserCAKeys ${authority.path}.pub`] })),
  own(t, startSshd({ flavour: 'openssh', username: 'other' })),
  own(t, startEcho()),
  own(
    t,
    startTarget((socket) => socket.resume().end('greetings')),
  ),
]);
const count = (text, pattern) => text.match(new RegExp(pattern, 'g'))?.length ?? 0;

async function openConnection(t, port) {
  const socket = connect(port, '127.0.0.1').on('error', () => {});
  t.teardown(() => socket.destroy());
  await echoed(socket);
  return socket;
}

/** Runs `change` while clients connect to each port, from before it until after it. Gives their failures. */
async function failuresDuring(ports, change) {
  const failures = [];
  const rounds = [...ports, ...ports].map((port) => ({ port, done: 0 }));
  let isOver = false;
  const clients = rounds.map(async (client) => {
    for (; !isOver; client.done++) {
      const answer = await echoThrough(client.port).catch((error) => error.message);
      if (!/^(hello|greetings)$/.test(answer)) failures.push(`${client.port}: ${answer}`);
      await sleep(1);
    }
  });
  const someMore = () => {
    const before = rounds.map(({ done }) => done);
    return until(() => rounds.every(({ done }, index) => done > before[index] + 3));
  };
  try {
    await someMore().then(change).then(someMore);
  } finally {
    isOver = true;
    await Promise.all(clients);
  }
  return failures;
}

/** The command, with a -L to the echo server, for the hosts of these lines. */
async function start(t, lines, args = ['a']) {
  const [config, port] = [sshConfig(...lines), await freePort()];
  const command = tunnelpool(t, ['-F', config, '-L', `${port}:${echo.address}`, ...args]);
  await command.waitFor(/a: (ready|backoff)/);
  const edit = (...now) => renameSync(sshConfig(...now), config);
  /** Gives what it logs. */
  const reload = async () => {
    const before = command.output();
    command.child.kill('SIGHUP');
    await command.waitFor(/Z reload .*\n/, count(before, 'Z reload ') + 1);
    return command.output().slice(before.length);
  };
  /** As `reload`, and asserts that no client fails. */
  const reloadUnderLoad = async (ports = [port]) => {
    let log;
    t.same(await failuresDuring(ports, async () => (log = await reload())), [], 'no client fails');
    return log;
  };
  return { ...command, port, edit, reload, reloadUnderLoad };
}

t.test('a new key carries new connections, and old ones and a -R go on', async (t) => {
  const [oldKey, newKey] = [makeKey(), makeKey()];
  sshd.authorize(`permitopen="${echo.address}" ${oldKey.publicKey}`);
  sshd.authorize(newKey.publicKey);
  const file = fileWith(oldKey.privateKey);
  const [remote, forbidden, path] = [await freePort(), await freePort(), join(tempDir(), 'socket')];
  const command = await start(t, hostBlock('a', sshd, `IdentityFile ${file}`), [
    ...['-R', `${remote}:${echo.address}`, '-R', `${path}:${echo.address}`],
    ...['-L', `${forbidden}:${greeter.address}`, '--drain', '0', 'a'],
  ]);
  await command.waitFor(/a: listening on/, 2);
  await t.rejects(echoThrough(forbidden));
  const old = [await openConnection(t, command.port), await openConnection(t, remote)];

  writeFileSync(file, newKey.privateKey);
  t.match(await command.reloadUnderLoad([command.port, remote, path]), /a: logged in anew\n.*reload done\n/);
  t.equal(await echoThrough(forbidden), 'greetings');
  for (const socket of old) t.equal(await echoed(socket), 'x');

  const cut = t.rejects(readText(old[0]), { code: 'ECONNRESET' });
  t.equal((await command.stop()).exitCode, 0, 'a stop ends the old tunnel too');
  await cut;
});

t.test('the old tunnel closes with its last connection', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const command = await start(t, loginBlock('a', sshd, `Port ${relay.port}`));
  const socket = await openConnection(t, command.port);
  await command.reload();
  t.equal(await echoed(socket), 'x');
  socket.end();
  await until(() => relay.connections[0].isClientClosed);
  t.equal(await echoThrough(command.port), 'hello');
});

t.test('a renewed certificate is used', async (t) => {
  const key = makeKey();
  const renew = (id) =>
    writeFileSync(`${key.path}-cert.pub`, signKey(authority, key, '-n', sshd.username, '-I', id));
  renew('monday');
  const command = await start(t, hostBlock('a', sshd, `IdentityFile ${key.path}`));
  renew('tuesday');
  t.match(await command.reloadUnderLoad(), /reload done\n/);
  t.match(sshd.log(), /Accepted publickey.* ID tuesday /);
});

t.test('a new HostName and user take over, and an open connection outlasts a drain', async (t) => {
  const first = await own(t, startSshd({ flavour: 'openssh', host: '127.0.0.2' }));
  const command = await start(t, loginBlock('a', first), ['-R', `127.0.0.1:0:${echo.address}`, 'a']);
  await command.waitFor(/a: listening on/);
  const socket = await openConnection(t, command.port);
  command.edit(...loginBlock('a', other));
  t.match(await command.reloadUnderLoad(), /reload done\n/);
  const [, remote] = await command.waitFor(/a: listening on 127.0.0.1:(\d+)/, 2);
  await sleep(5500);
  t.equal(await echoed(socket), 'x');
  await first.stop();
  t.equal(await echoThrough(command.port), 'hello');
  t.equal(await echoThrough(Number(remote)), 'hello', 'the -R has moved');
});

t.test('what is now broken is named, and the earlier settings keep serving', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const file = fileWith(sshd.userKey.privateKey);
  const block = (...more) => hostBlock('a', sshd, ...more, `Port ${relay.port}`, `IdentityFile ${file}`);
  const command = await start(t, block());
  const socket = await openConnection(t, command.port);

  writeFileSync(file, sshd.userKey.privateKey.slice(0, 200));
  for (const time of ['first', 'second']) {
    const why = /skipped the identity file[^]*keeps its earlier login[^]*done, with failures/;
    t.match(await command.reloadUnderLoad(), why, `a key that is cut short, the ${time} time`);
  }
  writeFileSync(file, sshd.userKey.privateKey);

  for (const [lines, why] of [
    [block('Frobnicate yes'), /reload failed, and the earlier configuration stays in use: .*frobnicate/i],
    [block(`Port ${await freePort()}`), /keeps its earlier login: .*(ECONNREFUSED|refused)/],
    [block('User nobody-here'), /keeps its earlier login: .*nobody-here/],
    [block(`Port ${other.port}`, 'UserKnownHostsFile none'), /keeps its earlier login: .*accept-new/],
    [block('ProxyCommand false'), /keeps its earlier login/],
  ]) {
    command.edit(...lines);
    t.match(await command.reloadUnderLoad(), why);
  }
  t.equal(await echoed(socket), 'x');
  for (const connection of relay.connections) connection.reset();
  await command.waitFor(/a: ready/, 2);
  t.equal(await echoThrough(command.port), 'hello', 'a later reconnect goes by the earlier settings');
});

t.test('each destination is reloaded by itself', async (t) => {
  const command = await start(t, [...loginBlock('a', sshd), ...loginBlock('b', sshd)], ['a', 'b']);
  await command.waitFor(/b: ready/);
  command.edit(...loginBlock('a', sshd, 'User nobody-here'), ...loginBlock('b', other));
  const log = await command.reloadUnderLoad();
  t.match(log, /a: could not log in anew/);
  t.match(log, /b: logged in anew/);
});

t.test('known_hosts decides at once, both ways', async (t) => {
  const { publicKey } = sshd.hostKeys[0];
  const file = fileWith('');
  const command = await start(t, loginBlock('a', sshd, `UserKnownHostsFile ${file}`));
  t.match(command.output(), /a: backoff/);
  writeFileSync(file, `* ${publicKey}\n`);
  t.match(await command.reload(), /a: ready[^]*reload done\n/);

  const cut = t.rejects(readText(await openConnection(t, command.port)), { code: 'ECONNRESET' });
  appendFileSync(file, `@revoked * ${publicKey}\n`);
  t.match(await command.reload(), /a: could not log in anew.*revoked/);
  await cut;
  await command.waitFor(/a: backoff.*revoked/);
});

t.test(
  'a host that now shows another key leaves the trusted tunnel in use, until known_hosts has it',
  async (t) => {
    const rotated = await own(t, startSshd({ flavour: 'openssh', hostKeys: [makeKey()] }));
    const file = fileWith(`* ${sshd.hostKeys[0].publicKey}\n`);
    const block = (...more) => loginBlock('a', sshd, `UserKnownHostsFile ${file}`, ...more);
    const command = await start(t, block());
    command.edit(...block(`ProxyCommand ${netcat} %h ${rotated.port}`));
    t.match(await command.reloadUnderLoad(), /keeps its earlier login: .*key/);
    t.notMatch(rotated.log(), /Accepted/);
    appendFileSync(file, `* ${rotated.hostKeys[0].publicKey}\n`);
    t.match(await command.reloadUnderLoad(), /reload done\n/);
    t.match(rotated.log(), /Accepted/);
  },
);

t.test('a destination that is down takes settings that do not work yet', async (t) => {
  const [gone, coming] = [await freePort(), await freePort()];
  const command = await start(t, loginBlock('a', sshd, `Port ${gone}`));
  command.edit(...loginBlock('a', sshd, `Port ${coming}`));
  t.match(await command.reload(), /could not log in anew, and is down/);
  await own(t, startSshd({ flavour: 'openssh', port: coming }));
  t.equal(await echoThrough(command.port), 'hello');
});

for (const keyword of ['LocalForward', 'RemoteForward']) {
  t.test(`a ${keyword} is added, removed or given a new target`, async (t) => {
    const [changed, removed, added] = [await freePort(), await freePort(), await freePort()];
    const line = (port, { address }) => `${keyword} ${port} ${address}`;
    const command = await start(t, loginBlock('a', sshd, line(changed, echo), line(removed, echo)));
    await command.waitFor(/listening on/, 3);
    const socket = await openConnection(t, removed);
    command.edit(...loginBlock('a', sshd, line(changed, greeter), line(added, echo)));
    t.match(await command.reloadUnderLoad([changed]), /is no longer forwarded/);
    await command.waitFor(/listening on/, 4);
    t.equal(await echoThrough(changed), 'greetings');
    t.equal(await echoThrough(added), 'hello');
    await until(() =>
      echoThrough(removed)
        .then(undefined, ({ code }) => code)
        .then((code) => code === 'ECONNREFUSED'),
    );
    t.equal(await echoed(socket), 'x');
    socket.end();
    t.equal((await command.stop()).exitCode, 0);
  });
}

t.test('a new forward that cannot open ends nothing', async (t) => {
  const command = await start(t, loginBlock('a', sshd));
  const lines = [
    `LocalForward ${echo.port} ${echo.address}`,
    `RemoteForward /no/such/socket ${echo.address}`,
  ];
  command.edit(...loginBlock('a', sshd, 'ExitOnForwardFailure yes', ...lines));
  t.match(await command.reloadUnderLoad(), /LocalForward .*(EADDRINUSE|in use)[^]*with failures/);
  command.edit(...loginBlock('a', sshd, `RemoteForward /no/other/socket ${echo.address}`));
  t.match(await command.reload(), /other.* is refused[^]*with failures/, 'a refused -R is a failure too');
  t.equal(await echoThrough(command.port), 'hello');
  t.equal((await command.stop()).exitCode, 0);
});

t.test('a listener stays open through changes that do not concern it', async (t) => {
  const [local, remote] = [await freePort(), await freePort()];
  const forward = `RemoteForward ${remote} ${echo.address}`;
  const second = await own(t, startSshd({ flavour: 'openssh', config: ['AllowTcpForwarding local'] }));
  const lines = (forA, forB) => [
    ...loginBlock('a', sshd, forward, `LocalForward 127.0.0.1:${local} ${echo.address}`, ...forA),
    ...loginBlock('b', second, ...forB),
  ];
  const command = await start(t, lines([], []), ['--replicas', 'a', 'b']);
  await command.waitFor(/a: listening on/);
  await command.waitFor(/b: ready/);
  command.edit(...lines(['StreamLocalBindMask 0077'], [forward]));
  const log = await command.reloadUnderLoad([command.port, local, remote]);
  t.match(log, /RemoteForward .* is refused.* b /);
  t.notMatch(log, /no longer|listening/);
  command.edit(...lines([], []));
  t.match(
    await command.reloadUnderLoad([remote]),
    /b: RemoteForward .* no longer forwarded\n.*reload done\n/,
  );
});

t.test('LogLevel is raised, and lowered again', async (t) => {
  const command = await start(t, loginBlock('a', sshd));
  command.edit(...loginBlock('a', sshd, 'LogLevel DEBUG3'));
  t.match(await command.reload(), /tunnelpool:ssh /);
  command.edit(...loginBlock('a', sshd));
  await command.reload();
  t.notMatch(await command.reload(), /tunnelpool:|attempt took/);
});

/** A line with which ssh waits, when it reads its configuration, until `open` is called. */
function gate() {
  const [reached, opened] = ['reached', 'opened'].map((name) => join(tempDir(), name));
  return {
    line: `Match exec "touch ${reached}; for i in $(seq 600); do test -e ${opened} && break; sleep 0.05; done"`,
    reached: () => until(() => existsSync(reached)),
    open: () => writeFileSync(opened, ''),
  };
}

t.test('signals during a reload share one more, which reads the latest file', async (t) => {
  const command = await start(t, loginBlock('a', sshd));
  const { line, reached, open } = gate();
  const logins = count(other.log(), 'Accepted');
  const failures = await failuresDuring([command.port], async () => {
    command.edit(...loginBlock('a', sshd), line);
    command.child.kill('SIGHUP');
    await reached();
    command.edit(...loginBlock('a', other));
    for (const nth of [2, 3]) {
      command.child.kill('SIGHUP');
      await command.waitFor(/SIGHUP: reading/, nth);
    }
    open();
    await command.waitFor(/reload done\n/, 2);
  });
  t.same(failures, []);
  t.ok(count(other.log(), 'Accepted') > logins);
  t.equal(count((await command.stop()).stderr, 'Z reload '), 2);
});

t.test('a signal during the start is kept for after it', async (t) => {
  const { line, reached, open } = gate();
  const command = tunnelpool(t, ['-F', sshConfig(...loginBlock('a', sshd), line), '-D', '0', 'a']);
  await reached();
  command.child.kill('SIGHUP');
  await command.waitFor(/SIGHUP: reading/);
  open();
  t.ok(await command.waitFor(/a: ready[^]*reload done\n/));
});

t.test('a signal during the start leaves ExitOnForwardFailure in force', async (t) => {
  const { line, reached, open } = gate();
  // A slow login lets the reload begin before the refusal comes.
  const proxy = `ProxyCommand sh -c 'sleep 1; exec ${netcat} %h %p'`;
  const config = sshConfig(...loginBlock('a', sshd, 'ExitOnForwardFailure yes', proxy), line);
  const command = tunnelpool(t, ['-F', config, '-R', `/no/such/socket:${echo.address}`, 'a']);
  await reached();
  command.child.kill('SIGHUP');
  await command.waitFor(/SIGHUP: reading/);
  open();
  t.match(await command.ended(), { exitCode: 1, stderr: /tunnelpool: -R / });
});

t.test('a stop ends a reload, and a signal during the stop changes nothing', async (t) => {
  const command = await start(t, loginBlock('a', sshd), ['--drain', '600', 'a']);
  const socket = await openConnection(t, command.port);
  const frozen = await own(t, startSshd({ flavour: 'openssh' }));
  const relay = await own(t, startRelay(frozen));
  frozen.freeze();
  command.edit(...loginBlock('a', sshd, `Port ${relay.port}`, 'ConnectTimeout 600'));
  command.child.kill('SIGHUP');
  await once(relay, 'connection');
  command.child.kill('SIGTERM');
  await command.waitFor(/SIGTERM/);
  command.child.kill('SIGHUP');
  await command.waitFor(/SIGHUP: ignored/);
  t.equal(await echoed(socket), 'x');
  socket.end();
  const { exitCode, stderr } = await command.ended();
  t.equal(exitCode, 0);
  t.notMatch(stderr, /reload|anew/);
});

t.test('with --resume, the old tunnel and the new one both outlive a cut', async (t) => {
  const host = await own(t, startKeeperHost());
  const relay = await own(t, startRelay(host));
  const command = await start(t, loginBlock('a', host, `Port ${relay.port}`), ['--resume', 'a']);
  const sockets = [await openConnection(t, command.port)];
  t.match(await command.reloadUnderLoad(), /reload done\n/);
  sockets.push(await openConnection(t, command.port));
  for (const connection of relay.connections) connection.reset();
  await command.waitFor(/a: resumed/, 2);
  for (const socket of sockets) t.equal(await echoed(socket), 'x');
  for (const socket of sockets) socket.end();
  t.equal((await command.stop()).exitCode, 0);
});
