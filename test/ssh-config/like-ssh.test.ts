import { execFile, execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { relative } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { countDecryptions } from '../fixtures/key-thread.js';
import { makeKey, sshKeygen } from '../fixtures/keys.js';
import { sshdFor } from '../fixtures/logins.js';
import { fileWith, hostBlock, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { rejection } from '../fixtures/waits.js';

const password = 'hunter2';
const sshd = await sshdFor(t, { flavour: 'openssh', password, config: ['MaxAuthTries 3'] });
const otherKey = () => `[127.0.0.1]:${sshd.port} ${makeKey().publicKey}\n`;

const resolve = (lines, options = {}) => resolveHost('node', { configFile: sshConfig(...lines), ...options });
const logIn = async (host) => (await connect(await host)).close();

/** Asserts that ssh and resolveHost both refuse the host's key. */
async function bothRefuse(t, lines, reason) {
  const said = await new Promise((done) => {
    const args = ['-F', sshConfig(...lines), '-o', 'BatchMode=yes', 'node', 'true'];
    execFile('ssh', args, (_error, _stdout, stderr) => done(stderr));
  });
  t.match(said, 'Host key verification failed', 'ssh refuses');
  await t.rejects(logIn(resolve(lines)), { reason });
}

t.test('NoHostAuthenticationForLocalhost does not cover the localhost of another machine', async (t) => {
  const lines = ['NoHostAuthenticationForLocalhost yes', 'UserKnownHostsFile /dev/null'];
  for (const route of ['ProxyJump edge', `ProxyCommand ${netcat} %h %p`]) {
    const config = [...loginBlock('node', sshd, ...lines, route), ...loginBlock('edge', sshd)];
    await bothRefuse(t, config, 'host-key-unknown');
  }
});

t.test('NoHostAuthenticationForLocalhost does not pass to a host that inherits the policy', async (t) => {
  const { hostKeys } = await resolve(['HostName 127.0.0.1', 'NoHostAuthenticationForLocalhost yes']);
  const key = { type: 'ssh-ed25519', blob: Buffer.alloc(51), fingerprint: 'SHA256:x' };
  const { signal } = new AbortController();
  for (const hostname of ['bastion', '127.0.0.999']) {
    const verdict = await hostKeys.verify(key, { host: hostname, hostname, port: 22, signal });
    t.match(verdict, { reason: 'host-key-unknown' }, hostname);
  }
});

t.test('accept-new takes no key that a KnownHostsCommand might contradict', async (t) => {
  const command = `KnownHostsCommand /bin/cat ${fileWith(otherKey())}`;
  const lines = [command, `UserKnownHostsFile ${fileWith('')}`, 'StrictHostKeyChecking accept-new'];
  await bothRefuse(t, loginBlock('node', sshd, ...lines), 'host-key-unknown');
});

t.test('reads a relative known_hosts file that follows an absolute one', async (t) => {
  const empty = fileWith('', 'known hosts');
  const files = `UserKnownHostsFile "${empty}" test/../${relative('.', fileWith(otherKey()))}`;
  await bothRefuse(
    t,
    loginBlock('node', sshd, files, 'StrictHostKeyChecking accept-new'),
    'host-key-changed',
  );
  t.equal(readFileSync(empty, 'utf8'), '');
});

t.test("a host's AddressFamily does not bind its jump host", async (t) => {
  const edge = loginBlock('edge', sshd, 'HostName localhost');
  const host = await resolve([...loginBlock('node', sshd, 'AddressFamily inet6', 'ProxyJump edge'), ...edge]);
  await t.resolves(logIn(host));
});

t.test('a key with a certificate uses up two tries, not three', async (t) => {
  const stranger = makeKey();
  sshKeygen('-s', makeKey().path, '-I', 'test', '-n', sshd.username, `${stranger.path}.pub`);
  await t.resolves(logIn(resolve(loginBlock('node', sshd, `IdentityFile ${stranger.path}`))));
});

t.test('decrypts a key once, for resolveHost and every login', async (t) => {
  const key = makeKey();
  sshd.authorize(key.publicKey);
  sshKeygen('-p', '-a', '1', '-N', 'open sesame', '-f', key.path);
  const decryptions = countDecryptions();
  const askPassphrase = async () => 'open sesame';
  const host = resolve(hostBlock('node', sshd, `IdentityFile ${key.path}`), { askPassphrase });
  await logIn(host);
  await logIn(host);
  t.equal(decryptions(), 1);
});

t.test('asks for a password, unless a key works or the configuration forbids it', async (t) => {
  const asked = [];
  const askPrompt = async (question) => (asked.push(question), password);
  await logIn(resolve(loginBlock('node', sshd), { askPrompt }));
  for (const line of ['PasswordAuthentication no', 'BatchMode yes', 'PreferredAuthentications publickey']) {
    t.match(await rejection(logIn(resolve(hostBlock('node', sshd, line), { askPrompt }))), {
      reason: 'auth',
    });
  }
  t.same(asked, []);
  await t.resolves(logIn(resolve(hostBlock('node', sshd), { askPrompt })));
  t.match(asked, [{ host: 'node', prompt: `Password for ${sshd.username}: `, echo: false }]);
  t.equal(asked.length, 1);
});

t.test('with no descriptor left to run ssh, it rejects and the process lives', async (t) => {
  const script = `const { sshSettings } = await import('tunnelpool/ssh-config');
    const { openSync } = await import('node:fs');
    const { stdout } = process;
    try { for (;;) openSync('/dev/null'); } catch {}
    await sshSettings('db', { configFile: 'none' }).catch((error) => stdout.write(error.message));`;
  const command = [
    '-c',
    'ulimit -n 256; exec "$@"',
    'sh',
    process.execPath,
    '--input-type=module',
    '-e',
    script,
  ];
  t.match(execFileSync('sh', command, { encoding: 'utf8' }), /cannot run ssh.*EMFILE/);
});
