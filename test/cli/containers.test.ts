// The command where there is no account, home, ssh, shell or terminal.
import { execFile } from 'node:child_process';
import fs, { chmodSync, readFileSync } from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { dirname } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { connect } from 'tunnelpool';
import { proxyCommand, resolveHost } from 'tunnelpool/ssh-config';
import { tunnelpool } from '../fixtures/command.js';
import { makeKey } from '../fixtures/keys.js';
import { needs } from '../fixtures/needs.js';
import { tempDir } from '../fixtures/processes.js';
import { condaForge, debian } from '../fixtures/programs.js';
import {
  fileWith,
  hostBlock,
  isRunning,
  loginBlock,
  netcat,
  sshConfig,
  startSshAgent,
} from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { until } from '../fixtures/waits.js';

const SECRET = 'open sesame';
const locked = makeKey({ passphrase: SECRET });
const [sshd, pam, { lib }] = await Promise.all([
  startSshd({ flavour: 'openssh', password: SECRET, authorizedKeys: [locked.publicKey] }),
  startSshd({ flavour: 'openssh', password: SECRET, keyboardInteractive: true }),
  debian('libnss-wrapper', 'libuid-wrapper', 'libpam-wrapper'),
]);
t.teardown(() => Promise.all([sshd.close(), pam.close()]));

const NO_ACCOUNT = {
  LD_PRELOAD: lib('libnss_wrapper.so'),
  NSS_WRAPPER_PASSWD: fileWith('other:x:54321:54321::/:/bin/sh\n'),
  NSS_WRAPPER_GROUP: fileWith('other:x:54321:\n'),
};
const NO_ASKPASS = { SSH_ASKPASS: '', SSH_ASKPASS_REQUIRE: '', DISPLAY: '', WAYLAND_DISPLAY: '' };
const destination = `${sshd.username}@${sshd.address}`;
const flags = ['-i', sshd.userKey.path, '-o', `UserKnownHostsFile=${sshd.dir}/known_hosts`];
const check = (t, args, env) => tunnelpool(t, ['check', ...args], { ...NO_ASKPASS, ...env }).ended();
const forced = ({ path }) => ({ SSH_ASKPASS: path, SSH_ASKPASS_REQUIRE: 'force' });
const logIn = async (host, options = undefined) => (await connect(await host, options)).close();

function askpass(ending = `echo '${SECRET}'; echo more`) {
  const log = fileWith('');
  const path = fileWith(`#!/bin/sh\necho "$1" >> ${log}\n${ending}\n`);
  chmodSync(path, 0o700);
  return { path, asked: () => readFileSync(log, 'utf8') };
}

t.test('gets in by its flags with no account, home, ssh, shell variable or temporary folder', async (t) => {
  const proxied = [...flags, '-o', `ProxyCommand=${netcat} %h %p`];
  const bare = { ...NO_ACCOUNT, HOME: undefined, PATH: tempDir() };
  for (const [args, env] of [
    [['-F', 'none', ...flags], NO_ACCOUNT],
    [flags, bare],
    // A folder on the PATH that this user may not search gives the same error, EACCES.
    [flags, { PATH: dirname(fileWith('', 'ssh')) }],
    [proxied, { ...bare, HOME: '', SHELL: '/no/such/shell', TMPDIR: '/no/such/folder' }],
  ]) {
    t.match(await check(t, [...args, destination], env), { exitCode: 0, stderr: /^$/ });
  }
});

t.test('with no account, it says what it cannot do', async (t) => {
  t.match(await check(t, ['-F', sshConfig(), destination], NO_ACCOUNT), {
    exitCode: 2,
    stderr: /-F .* needs ssh, and ssh does not run under a uid that has no account/,
  });
  t.match(await check(t, [sshd.address], NO_ACCOUNT), { exitCode: 2, stderr: /Write user@host/ });
});

t.test(
  "OpenSSH 10's default identities bring no warning, and follow the agent",
  needs.openssh10,
  async (t) => {
    const [home, agent, { env }] = [tempDir(), await startSshAgent(), await condaForge('openssh=10')];
    const oneTry = await startSshd({ flavour: 'openssh', config: ['MaxAuthTries 1'] });
    t.teardown(() => Promise.all([agent.close(), oneTry.close()]));
    agent.add(oneTry.userKey);
    fs.mkdirSync(`${home}/.ssh`);
    fs.copyFileSync(makeKey().path, `${home}/.ssh/id_ed25519`);
    // ssh finds the home by the account, so only one of our own keeps it from the real ~/.ssh.
    const NSS_WRAPPER_PASSWD = fileWith(`me:x:${process.getuid()}:${process.getgid()}::${home}:/bin/sh\n`);
    const args = ['-F', fileWith(hostBlock('node', oneTry).join('\n')), 'node'];
    t.match(await check(t, args, { ...NO_ACCOUNT, NSS_WRAPPER_PASSWD, ...env, SSH_AUTH_SOCK: agent.path }), {
      exitCode: 0,
      stderr: /^$/,
    });
  },
);

t.test('a new host that cannot be recorded is held to its first key', async (t) => {
  const lines = ['UserKnownHostsFile /proc/read-only/known_hosts', 'StrictHostKeyChecking accept-new'];
  const other = await startSshd({ flavour: 'openssh', hostKeys: [makeKey()] });
  t.teardown(() => other.close());
  const warnings = [];
  const resolve = (server) =>
    resolveHost('node', {
      configFile: sshConfig(...loginBlock('node', server, 'HostKeyAlias one', ...lines)),
      onWarning: (line) => warnings.push(line),
    });
  await logIn(resolve(sshd));
  t.match(warnings, [/known_hosts cannot be written.*until this process ends/]);
  await t.rejects(logIn(resolve(other)), { reason: 'host-key-changed' });
  await t.resolves(logIn(resolve(sshd)));
});

t.test('with no shell, a proxy command of plain words still runs', async (t) => {
  const { existsSync } = fs;
  const patch = (replacement) => ((fs.existsSync = replacement), syncBuiltinESMExports());
  patch((path) => path !== '/bin/sh' && existsSync(path));
  t.teardown(() => patch(existsSync));
  const through = (command) => logIn(sshd.address, { ...sshd.options, via: proxyCommand(command) });
  await t.resolves(through(`${netcat} %h %p`));
  await t.rejects(through(`${netcat} "%h" %p`), { message: /needs a shell, and there is no \/bin\/sh/ });
});

t.test('SSH_ASKPASS is asked what ssh asks it', async (t) => {
  for (const lines of [
    hostBlock('node', sshd),
    hostBlock('node', sshd, `IdentityFile ${locked.path}`),
    hostBlock('node', pam, 'PreferredAuthentications keyboard-interactive'),
  ]) {
    const [ours, theirs] = [askpass(), askpass()];
    const args = ['-F', sshConfig(...lines), 'node'];
    await promisify(execFile)('ssh', [...args, 'true'], { env: { ...process.env, ...forced(theirs) } });
    t.match(await check(t, args, forced(ours)), { exitCode: 0 });
    t.equal(ours.asked(), theirs.asked());
  }
});

t.test("SSH_ASKPASS is asked under ssh's conditions, and otherwise the error says why not", async (t) => {
  const args = ['-F', sshConfig(...hostBlock('node', sshd)), 'node'];
  const SSH_ASKPASS = askpass().path;
  t.match(await check(t, args, { SSH_ASKPASS, DISPLAY: ':9' }), { exitCode: 0 });
  for (const [env, stdout] of [
    [{}, /No password was tried: there is no terminal.*SSH_ASKPASS/],
    [{ SSH_ASKPASS }, /No password was tried: .*SSH_ASKPASS_REQUIRE=force/],
    [{ SSH_ASKPASS, DISPLAY: ':9', SSH_ASKPASS_REQUIRE: 'never' }, /No password was tried/],
    [{ SSH_ASKPASS: askpass('exit 3').path, DISPLAY: ':9' }, /SSH_ASKPASS \(.*\) ended with 3/],
    [{ SSH_ASKPASS: '/no/such/program', DISPLAY: ':9' }, /SSH_ASKPASS \(.*\) did not start: ENOENT/],
  ]) {
    t.match(await check(t, args, env), { exitCode: 1, stdout });
  }
});

const unlocking = ['-F', sshConfig(...hostBlock('node', sshd, `IdentityFile ${locked.path}`)), 'node'];

t.test("a stop ends SSH_ASKPASS's program, and what that waits for", async (t) => {
  for (const args of [unlocking, ['check', ...unlocking]]) {
    const file = fileWith('');
    const command = tunnelpool(t, args, forced(askpass(`sleep 60 2>&- & echo $$ $! > ${file}; wait`)));
    const pids = await until(() => /(\d+) (\d+)\n/.exec(readFileSync(file, 'utf8'))?.slice(1));
    await command.stop();
    await t.resolves(until(() => !pids.some(isRunning)));
  }
});

t.test("SSH_ASKPASS's answer counts though it has started a daemon, which is left running", async (t) => {
  const file = fileWith('');
  const program = askpass(`sleep 60 >&- & echo $! > ${file}; echo '${SECRET}'`);
  t.match(await check(t, ['--log-format', 'json', ...unlocking], forced(program)), { exitCode: 0 });
  const daemon = Number(readFileSync(file, 'utf8'));
  t.ok(isRunning(daemon));
  process.kill(daemon);
});

t.test(
  'SIGHUP asks again for a passphrase that was missing or wrong, and not for one that worked',
  async (t) => {
    const vault = fileWith('');
    const program = askpass(`cat ${vault}`);
    const command = tunnelpool(t, ['-vv', '-oPasswordAuthentication=no', ...unlocking], forced(program));
    await command.waitFor(/node: backoff/);
    const questions = [];
    for (const answer of ['a slip', SECRET, 'another slip']) {
      fs.writeFileSync(vault, answer);
      const before = program.asked().length;
      command.child.kill('SIGHUP');
      await command.waitFor(/Z reload /, questions.length + 1);
      questions.push(program.asked().slice(before).split('\n').length - 1);
    }
    t.same(questions, [3, 1, 0]);
    t.match(command.output(), /reload done, with failures[^]*reload done\n[^]*reload done\n/);
    t.notMatch(command.output(), / slip|open sesame/);
  },
);

t.test('resolveHost names the setting that kept a password from being tried', async (t) => {
  const askPrompt = async () => SECRET;
  for (const [line, options, why] of [
    ['', {}, 'resolveHost was given no askPrompt'],
    ['BatchMode yes', { askPrompt }, 'BatchMode is on'],
    ['PasswordAuthentication no', { askPrompt }, 'PasswordAuthentication is off'],
    ['PreferredAuthentications publickey', { askPrompt }, 'PreferredAuthentications lacks password'],
  ]) {
    const host = resolveHost('node', { configFile: sshConfig(...hostBlock('node', sshd, line)), ...options });
    await t.rejects(logIn(host), { reason: 'auth', message: `No password was tried: ${why}` });
  }
});
