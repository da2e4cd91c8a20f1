import { copyFileSync, rmSync } from 'node:fs';
import { inspect } from 'node:util';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost, sshSettings } from 'tunnelpool/ssh-config';
import { makeKey, sshKeygen } from '../fixtures/keys.js';
import { fileWith, hostBlock, sshConfig, startSshAgent } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { rejection } from '../fixtures/waits.js';

const authority = makeKey();
const sshd = await startSshd({
  flavour: 'openssh',
  config: [`TrustedUserCAKeys ${authority.path}.pub`, 'MaxAuthTries 3'],
});
t.teardown(() => sshd.close());

function resolve(lines, options = {}) {
  return resolveHost('node', { configFile: sshConfig(...hostBlock('node', sshd, ...lines)), ...options });
}

async function logIn(host) {
  await (await connect(await host)).close();
}

function lockedKey() {
  const key = makeKey();
  sshd.authorize(key.publicKey);
  const plain = { path: fileWith(key.privateKey) };
  sshKeygen('-p', '-a', '1', '-N', 'open sesame', '-f', key.path);
  return { ...key, plain };
}

async function agentWith(t, ...keys) {
  const agent = await startSshAgent();
  t.teardown(() => agent.close());
  keys.forEach(agent.add);
  return agent;
}

const sign = (key, validity = '+1h') =>
  sshKeygen('-s', authority.path, '-I', 'test', '-n', sshd.username, '-V', validity, `${key.path}.pub`);

t.test('skips files that are missing or unusable, and says so once', async (t) => {
  const junk = fileWith('not a key');
  const locked = lockedKey();
  const warnings = [];
  const files = ['/no/such/key', junk, locked.path, sshd.userKey.path];
  const host = resolve(
    files.map((file) => `IdentityFile ${file}`),
    { onWarning: (line) => warnings.push(line) },
  );
  await logIn(host);
  await logIn(host);
  t.equal(warnings.length, 3);
  t.match(warnings, [/\/no\/such\/key, which does not exist/, /is not a private key/, /is encrypted/]);
});

t.test("ssh's default files are whichever it says: the agent goes first, and none is missed", async (t) => {
  const agent = await agentWith(t, sshd.userKey);
  // As many as the host allows tries, and one that no ssh has yet.
  const files = [makeKey().path, makeKey().path, makeKey().path, '/no/such/.ssh/id_future'];
  const readSettings = async (destination, options) =>
    new Map([...(await sshSettings(destination, options)), ['identityfile', files]]);
  const warnings = [];
  const onWarning = (line) => warnings.push(line);
  await t.resolves(logIn(resolve([`IdentityAgent ${agent.path}`], { readSettings, onWarning })));
  t.same(warnings, []);
});

t.test('with no key at all, the host still says what it accepts', async (t) => {
  const warnings = [];
  const error = await rejection(logIn(resolve([], { onWarning: (line) => warnings.push(line) })));
  t.match(error, { reason: 'auth', message: /publickey/ });
  t.match(warnings, [/found no key/]);
});

t.test('asks for a passphrase once, for all attempts and hosts', async (t) => {
  const key = lockedKey();
  const asked = [];
  const askPassphrase = async (file) => (asked.push(file) === 1 ? 'a slip' : 'open sesame');
  const hosts = await Promise.all([1, 2].map(() => resolve([`IdentityFile ${key.path}`], { askPassphrase })));
  t.same(asked, [key.path, key.path], 'again only after a wrong answer');
  for (const host of [...hosts, ...hosts]) await logIn(host);
  t.equal(asked.length, 2);
  t.notMatch(inspect(hosts, { depth: null }), 'sesame');
});

t.test(
  'gives up on a key after three wrong answers or an empty one, and never asks in BatchMode',
  async (t) => {
    const lines = [`IdentityFile ${lockedKey().path}`, `IdentityFile ${sshd.userKey.path}`];
    for (const [answer, extra, expected] of [
      ['wrong', [], 3],
      ['', [], 1],
      ['open sesame', ['BatchMode yes'], 0],
    ]) {
      let asked = 0;
      await logIn(resolve([...lines, ...extra], { askPassphrase: async () => (asked++, answer) }));
      t.equal(asked, expected);
    }
  },
);

t.test('an abort ends the wait for a passphrase', async (t) => {
  const controller = new AbortController();
  const askPassphrase = () => new Promise(() => controller.abort('gone'));
  const host = resolve([`IdentityFile ${lockedKey().path}`], { askPassphrase, signal: controller.signal });
  t.equal(await rejection(host), 'gone');
});

t.test('never asks for a key that the agent holds, even with no .pub beside it', async (t) => {
  const key = lockedKey();
  rmSync(`${key.path}.pub`);
  const agent = await agentWith(t, key.plain);
  const askPassphrase = () => Promise.reject(new Error('asked'));
  const lines = [`IdentityFile ${key.path}`, `IdentityAgent ${agent.path}`, 'IdentitiesOnly yes'];
  await t.resolves(logIn(resolve(lines, { askPassphrase })));
});

t.test('finds the agent as IdentityAgent says', async (t) => {
  const agent = await agentWith(t, sshd.userKey);
  t.teardown(() => void delete process.env.SSH_AUTH_SOCK);
  process.env.OTHER_AGENT = agent.path;
  await t.resolves(logIn(resolve(['IdentityAgent $OTHER_AGENT'])));
  process.env.SSH_AUTH_SOCK = agent.path;
  await t.resolves(logIn(resolve([])));
  await t.rejects(logIn(resolve(['IdentityAgent none'])), { reason: 'auth' });
  await t.rejects(logIn(resolve(['IdentitiesOnly yes'])), { reason: 'auth' });
  await t.rejects(logIn(resolve(['PubkeyAuthentication no'])), { reason: 'auth' });
  await t.resolves(logIn(resolve([`IdentityFile ${sshd.userKey.path}`, 'IdentityAgent /no/such/agent'])));
});

t.test('a .pub file picks one key from an agent that holds more than the host lets us try', async (t) => {
  const agent = await agentWith(t, makeKey(), makeKey(), makeKey(), sshd.userKey);
  const lines = [`IdentityAgent ${agent.path}`];
  await t.rejects(logIn(resolve(lines)), { reason: 'auth' });
  const publicOnly = fileWith(sshd.userKey.publicKey, 'key.pub');
  await t.resolves(logIn(resolve([...lines, `IdentityFile ${publicOnly}`, 'IdentitiesOnly yes'])));
});

t.test('offers a certificate: beside its key, named, or for a key in the agent', async (t) => {
  const key = makeKey();
  sign(key);
  await t.resolves(logIn(resolve([`IdentityFile ${key.path}`])));
  const certificate = fileWith('');
  copyFileSync(`${key.path}-cert.pub`, certificate);
  rmSync(`${key.path}-cert.pub`);
  await t.rejects(logIn(resolve([`IdentityFile ${key.path}`])), { reason: 'auth' });
  await t.resolves(logIn(resolve([`IdentityFile ${key.path}`, `CertificateFile ${certificate}`])));
  const agent = await agentWith(t, key);
  await t.resolves(logIn(resolve([`IdentityAgent ${agent.path}`, `CertificateFile ${certificate}`])));
});

t.test('a renewed certificate counts from the next attempt', async (t) => {
  const key = makeKey();
  sign(key, '-2h:-1h');
  const host = await resolve([`IdentityFile ${key.path}`]);
  await t.rejects(logIn(host), { reason: 'auth', message: /expired/ });
  sign(key);
  await t.resolves(logIn(host));
});
