import t from 'tap';
import { KEY_KINDS, keyForms, PASTES } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { needs } from '../../fixtures/needs.js';

const sshd = await sshdFor(t);

for (const kind of Object.keys(KEY_KINDS)) {
  t.test(`logs in with each form of ${kind} key`, async (t) => {
    for (const { name, text, passphrase, publicKey } of keyForms(kind)) {
      sshd.authorize(publicKey);
      await t.resolves(logIn(sshd, { auth: { privateKey: text, passphrase } }), name);
    }
  });
}

t.test('logs in with a key however it was pasted', async (t) => {
  for (const [how, paste] of Object.entries(PASTES)) {
    await t.resolves(logIn(sshd, { auth: { privateKey: paste(sshd.userKey.privateKey) } }), how);
  }
});

t.test('signs with whichever SHA-2 hash the host takes for RSA', needs.openssh10, async (t) => {
  const key = makeKey({ type: 'rsa' });
  for (const algorithm of ['rsa-sha2-256', 'rsa-sha2-512']) {
    const config = [`PubkeyAcceptedAlgorithms ${algorithm}`];
    // OpenSSH 9.2 announces both hashes whatever it is set to take, and ssh fails there too.
    const strict = await sshdFor(t, { flavour: 'openssh-10', config, authorizedKeys: [key.publicKey] });
    await t.resolves(logIn(strict, { auth: { privateKey: key.privateKey } }), algorithm);
  }
});

t.test('names a refused key by its fingerprint, and says what the host accepts', async (t) => {
  const key = makeKey();
  const error = await refusal(sshd, { auth: { privateKey: key.privateKey } });
  t.match(error, {
    reason: 'auth',
    code: 'EACCES',
    phase: 'auth',
    retryable: false,
    message: key.fingerprint,
  });
  t.match(error.message, /asks for publickey.*\. Check the user name/);
});

t.test('refuses a bad key as a bad option', async (t) => {
  const error = await refusal(sshd, { auth: { privateKey: sshd.userKey.publicKey } });
  t.match(error, { reason: 'config', message: /auth.privateKey is a public key/ });
});
