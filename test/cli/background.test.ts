// -f, the pid file and the log file.
import { existsSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { echoThrough, tunnelpool, tunnelpoolOnTerminal } from '../fixtures/command.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { childrenOf, tempDir } from '../fixtures/processes.js';
import { own } from '../fixtures/scene.js';
import { hostBlock, isRunning, loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';
import { startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const locked = makeKey({ passphrase: 'open sesame' });
const sshd = await own(
  t,
  startSshd({ flavour: 'openssh', authorizedKeys: [locked.publicKey], password: 'plain' }),
);
const echo = await own(t, startEcho());
const config = sshConfig(
  ...loginBlock('node', sshd),
  ...hostBlock('locked', sshd, `IdentityFile ${locked.path}`),
  ...hostBlock('password', sshd, 'PubkeyAuthentication no'),
  ...loginBlock('stranger', sshd, 'UserKnownHostsFile none'),
);

async function scene() {
  const [folder, port] = [tempDir(), await freePort()];
  const env = { AUTOSSH_PIDFILE: join(folder, 'pid'), AUTOSSH_LOGFILE: join(folder, 'log') };
  return {
    ...{ port, env, args: ['-F', config, '-L', `${port}:${echo.address}`] },
    pid: () => Number(readFileSync(env.AUTOSSH_PIDFILE, 'utf8')),
    log: () => readFileSync(env.AUTOSSH_LOGFILE, 'utf8'),
  };
}

t.test('returns once the forwards work, and the pid file names the process to kill', async (t) => {
  const { port, env, args, pid, log } = await scene();
  writeFileSync(env.AUTOSSH_PIDFILE, '99999999\nleft by a process that was killed\n');
  const { exitCode, stderr } = await tunnelpool(
    t,
    // On localhost, sshd picks a port that is free on ::1, and may be another's on 127.0.0.1.
    ['-f', '-R', `127.0.0.1:0:${echo.address}`, ...args, 'node'],
    env,
  ).ended();
  t.equal(exitCode, 0);
  t.equal(await echoThrough(Number(/node: listening on 127.0.0.1:(\d+)/.exec(stderr)[1])), 'hello');
  const daemon = pid();
  t.match(stderr, `as process ${daemon}\n`);

  t.match(await tunnelpool(t, ['-f', ...args, 'node'], env).ended(), {
    exitCode: 1,
    stderr: /already in use.*\n$/,
  });
  t.equal(pid(), daemon, 'a second copy leaves the file alone');

  process.kill(daemon, 'SIGHUP');
  await until(() => log().includes('reload done\n'));
  t.equal(await echoThrough(port), 'hello');
  process.kill(daemon, 'SIGTERM');
  await until(() => !isRunning(daemon));
  t.notOk(existsSync(env.AUTOSSH_PIDFILE));
  t.match(log(), /node: ready\n[^]*node: closed\n$/);
  t.equal(statSync(env.AUTOSSH_LOGFILE).mode & 0o777, 0o600);
});

t.test("both files work without -f, and a successor's pid file stays", async (t) => {
  const { env, args, pid, log } = await scene();
  const command = tunnelpool(t, [...args, 'node'], env);
  await until(() => existsSync(env.AUTOSSH_LOGFILE) && log().includes('node: ready'));
  t.equal(pid(), command.child.pid);
  writeFileSync(env.AUTOSSH_PIDFILE, `${process.pid}\n`);
  t.same(await command.stop(), { exitCode: 0, stdout: '', stderr: '' });
  t.equal(pid(), process.pid);
});

t.test('a start that fails says why, exits with its code, and leaves nothing', async (t) => {
  for (const [words, exitCode, stderr, more] of [
    [['-o', 'ConnectTimeout=soon', 'node'], 2, /ssh refuses its configuration/],
    [['-q', 'stranger'], 1, /stranger: .*accept-new.*\ntunnelpool: could not log in/],
    [
      ['-oExitOnForwardFailure=yes', '-R', `/no/such/folder/socket:${echo.address}`, 'node'],
      1,
      /tunnelpool: -R /,
    ],
    [['node'], 1, /cannot write AUTOSSH_PIDFILE: ENOENT/, { AUTOSSH_PIDFILE: '/no/such/folder/pid' }],
    [['node'], 1, /cannot open the log file: ENOENT/, { AUTOSSH_LOGFILE: '/no/such/folder/log' }],
  ]) {
    const { port, env, args } = await scene();
    t.match(await tunnelpool(t, ['-f', ...args, ...words], { ...env, ...more }).ended(), {
      exitCode,
      stderr,
    });
    t.notOk(existsSync(env.AUTOSSH_PIDFILE));
    await t.rejects(echoThrough(port), { code: 'ECONNREFUSED' });
  }
});

t.test('keeps trying a host that is down, and with AUTOSSH_GATETIME=0 one that refuses', async (t) => {
  const [down, refusing, latePort] = [await scene(), await scene(), await freePort()];
  const outcome = { exitCode: 0, stderr: /no destination is connected yet/ };
  t.match(await tunnelpool(t, ['-f', ...down.args, `node:${latePort}`]).ended(), outcome);
  await own(t, startSshd({ flavour: 'openssh', port: latePort }));
  t.equal(await echoThrough(down.port), 'hello');

  const env = { ...refusing.env, AUTOSSH_GATETIME: '0' };
  t.match(await tunnelpool(t, ['-f', ...refusing.args, 'stranger'], env).ended(), outcome);
  t.ok(isRunning(refusing.pid()));
});

t.test('ExitOnForwardFailure ends nothing once in the background, or with AUTOSSH_GATETIME=0', async (t) => {
  // As after a reboot, when sshd still holds the port for the connection from before.
  const squatter = await own(t, startEcho({ port: await freePort() }));
  const forward = ['-f', '-oExitOnForwardFailure=yes', '-R', `${squatter.address}:${echo.address}`];
  const [late, patient, latePort] = [await scene(), await scene(), await freePort()];
  const started = await tunnelpool(t, [...forward, ...late.args, `node:${latePort}`], late.env).ended();
  t.equal(started.exitCode, 0);
  await own(t, startSshd({ flavour: 'openssh', port: latePort }));
  await until(() => late.log().includes('-R '));
  t.match(late.log(), /will be asked for again/);
  t.equal(await echoThrough(late.port), 'hello');

  const env = { ...patient.env, AUTOSSH_GATETIME: '0' };
  t.match(await tunnelpool(t, [...forward, ...patient.args, 'node'], env).ended(), {
    exitCode: 0,
    stderr: /will be asked for again/,
  });
});

t.test('SIGUSR1, and SIGHUP off a terminal, are ignored during the start too', async (t) => {
  const silent = await own(t, startStall('silence'));
  const command = tunnelpool(t, ['-f', '-F', config, '-oConnectTimeout=600', `node:${silent.port}`]);
  await command.waitFor(/: connecting/);
  for (const signal of ['SIGHUP', 'SIGUSR1']) {
    command.child.kill(signal);
    await command.waitFor(new RegExp(`${signal}: ignored`));
  }
  await silent.close();
  const { exitCode, stderr } = await command.ended();
  t.equal(exitCode, 0);
  t.notMatch(stderr, /Debugger/);
});

t.test('the background process ends with a command that is stopped during the start', async (t) => {
  const silent = await own(t, startStall('silence'));
  for (const signal of ['SIGINT', 'SIGKILL']) {
    const { args } = await scene();
    const command = tunnelpool(t, ['-f', ...args, '-oConnectTimeout=600', `node:${silent.port}`]);
    await command.waitFor(/: connecting/);
    const [daemon] = childrenOf(command.child);
    t.ok(isRunning(daemon));
    command.child.kill(signal);
    t.not((await command.ended()).exitCode, 0);
    await until(() => !isRunning(daemon));
  }
});

t.test('asks on the terminal, and then reconnects with the passphrase but cannot prompt', async (t) => {
  const { port, env, args, log } = await scene();
  const command = await tunnelpoolOnTerminal(t, [
    '-f',
    '-E',
    env.AUTOSSH_LOGFILE,
    ...args,
    'locked',
    'password',
  ]);
  for (const [prompt, answer] of [
    [/Passphrase for/, 'a slip'],
    [/Wrong passphrase.*\s+Passphrase for/, 'open sesame'],
    [/Password for/, 'plain'],
  ]) {
    await command.waitFor(prompt);
    command.child.stdin.write(`${answer}\r`);
  }
  const { exitCode, stdout } = await command.ended();
  t.equal(exitCode, 0);
  t.match(stdout, /password prompts at login.*a reconnect will fail/);
  const [, daemon] = /as process (\d+)/.exec(stdout);
  const seen = ['cmdline', 'environ'].map((name) => readFileSync(`/proc/${daemon}/${name}`, 'utf8'));
  t.notOk([...seen, stdout, log()].some((text) => text.includes('sesame')));

  process.kill(Number(daemon), 'SIGHUP');
  await until(() => log().includes('reload done'));
  t.match(log(), /locked: logged in anew/, 'a reload remembers the passphrase');
  t.match(log(), /password: could not log in anew, and keeps its earlier login: .*cannot prompt/);

  await sshd.restart();
  await until(() => /password: backoff.*cannot prompt/.test(log()), 'a login that needs a prompt');
  t.equal(await echoThrough(port), 'hello');
});

t.test('Ctrl-C at a prompt is a failure to start', async (t) => {
  const command = await tunnelpoolOnTerminal(t, ['-f', '-F', config, 'locked']);
  await command.waitFor(/Passphrase for/);
  command.child.stdin.write('\x03');
  t.match(await command.ended(), {
    exitCode: 1,
    stdout: /stopped before it went to the background \(SIGINT\)/,
  });
});
