import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { startAgent } from '../../fixtures/key-agents.js';
import { certify, PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { tempDir } from '../../fixtures/processes.js';

const sshd = await sshdFor(t);
const { userKey } = sshd;
const noAuth = { auth: undefined };

function homeWith(files) {
  process.env.HOME = tempDir();
  mkdirSync(join(process.env.HOME, '.ssh'));
  for (const [name, text] of Object.entries(files)) writeFileSync(join(process.env.HOME, '.ssh', name), text);
}

t.afterEach(() => delete process.env.SSH_AUTH_SOCK);

t.test('with no options, uses the OS user, ~/.ssh/id_* and ~/.ssh/known_hosts', async (t) => {
  homeWith({
    id_rsa: makeKey({ type: 'rsa' }).privateKey,
    id_ecdsa: 'junk',
    id_ed25519: userKey.privateKey,
    known_hosts: `[${sshd.host}]:${sshd.port} ${sshd.hostKeys[0].publicKey}\n`,
  });
  const tunnel = await connect(sshd.address);
  t.equal(tunnel.info.fingerprint, sshd.hostKeys[0].fingerprint);
  await tunnel.close();

  homeWith({ id_ed25519: userKey.privateKey });
  await t.rejects(connect(sshd.address), { reason: 'host-key-unknown', message: '/etc/ssh/ssh_known_hosts' });
});

t.test('tries the agent, and then the files, and offers no key twice', async (t) => {
  const wrong = makeKey();
  const agent = await startAgent(wrong);
  t.teardown(() => agent.close());
  process.env.SSH_AUTH_SOCK = agent.path;
  homeWith({ id_work: userKey.privateKey });
  await t.resolves(logIn(sshd, noAuth));

  homeWith({ id_ed25519: wrong.privateKey });
  const { message } = await refusal(sshd, noAuth);
  t.match(message, `the agent's ssh-ed25519 key ${wrong.fingerprint}`);
  t.notMatch(message, 'id_ed25519');
  agent.add(userKey.path);
  await t.resolves(logIn(sshd, noAuth));
});

t.test('offers the certificate beside a key', async (t) => {
  const [authority, key] = [makeKey(), makeKey()];
  const server = await sshdFor(t, {
    flavour: 'openssh',
    config: [`TrustedUserCAKeys ${authority.path}.pub`],
  });
  homeWith({
    id_ed25519: key.privateKey,
    'id_ed25519-cert.pub': certify(authority, key, '-n', server.username),
  });
  await t.resolves(logIn(server, noAuth));
  homeWith({ id_ed25519: userKey.privateKey, 'id_ed25519-cert.pub': 'junk' });
  await t.resolves(logIn(server, noAuth), 'a bad one does not stop its key');
});

t.test('says what it skipped, and why', async (t) => {
  homeWith({});
  t.match(await refusal(sshd, noAuth), {
    reason: 'auth',
    message: /SSH_AUTH_SOCK is not set.*holds no id_\* key/,
  });

  homeWith({ id_ed25519: rewrite(userKey, PASSPHRASE) });
  mkdirSync(join(process.env.HOME, '.ssh/id_rsa'));
  process.env.SSH_AUTH_SOCK = join(sshd.dir, 'gone');
  const { message } = await refusal(sshd, noAuth);
  for (const part of [
    /gone cannot be reached/,
    /id_rsa is not a key file/,
    /id_ed25519 is encrypted.*ssh-add/,
  ]) {
    t.match(message, part);
  }
});
