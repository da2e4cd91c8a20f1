import { createPrivateKey } from 'node:crypto';
import t from 'tap';
import { readCertificate } from '../../../dist/trust/keys/certificate.js';
import { blobOf } from '../../fixtures/host-certificates.js';
import { certify, KEY_KINDS, keyForms, PASSPHRASE, PASTES, rewrite } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { readKey } from './read-key.js';

for (const kind of Object.keys(KEY_KINDS)) {
  t.test(`reads each form of ${kind} key, however it was pasted`, async (t) => {
    for (const { name, text, passphrase, publicKey } of keyForms(kind)) {
      t.equal(await readKey(text, passphrase), publicKey, name);
      const results = await Promise.all(
        Object.entries(PASTES).map(async ([how, paste]) => [how, await readKey(paste(text), passphrase)]),
      );
      const misread = results.filter(([, result]) => result !== publicKey);
      t.same(misread, [], `${name}, pasted`);
    }
  });
}

t.test('reads OpenSSH keys under each cipher that ssh-keygen offers', async (t) => {
  const key = makeKey();
  const aes = [128, 192, 256].flatMap((bits) => [`aes${bits}-ctr`, `aes${bits}-cbc`]);
  const authenticated = ['aes128-gcm', 'aes256-gcm', 'chacha20-poly1305'].map(
    (name) => `${name}@openssh.com`,
  );
  for (const cipher of [...aes, '3des-cbc', ...authenticated]) {
    const text = rewrite(key, PASSPHRASE, '-Z', cipher);
    t.equal(await readKey(text, PASSPHRASE), key.publicKey, cipher);
    t.match(await readKey(text, 'other'), /passphrase is wrong/);
  }
});

t.test('reads DER, and a body that lost both its BEGIN and END lines', async (t) => {
  const key = makeKey({ type: 'ecdsa', format: 'PEM' });
  const object = createPrivateKey(key.privateKey);
  for (const type of ['pkcs8', 'sec1'])
    t.equal(await readKey(object.export({ format: 'der', type })), key.publicKey);
  const locked = object.export({
    format: 'der',
    type: 'pkcs8',
    cipher: 'aes-256-cbc',
    passphrase: PASSPHRASE,
  });
  t.equal(await readKey(locked, PASSPHRASE), key.publicKey);
  t.match(await readKey(locked), /no passphrase/);
  for (const text of [key.privateKey, rewrite(key, '')]) {
    t.equal(await readKey(text.replace(/^-.*$/gm, '')), key.publicKey);
  }
});

t.test('finds the key beside its public half, and ignores a passphrase that it does not need', async (t) => {
  const key = makeKey();
  t.equal(await readKey(`${key.publicKey}\n${key.privateKey}`), key.publicKey);
  t.equal(await readKey(key.privateKey, 'unused'), key.publicKey);
});

t.test('reads a certificate, however it was pasted', async (t) => {
  const key = makeKey();
  const [type, base64] = certify(makeKey(), key, '-n', 'ann').trim().split(' ');
  const publicBlob = blobOf(key.publicKey);
  for (const [how, paste] of Object.entries(PASTES)) {
    const { blob } = readCertificate(paste(`${type} ${base64} ann@laptop\n`), publicBlob);
    t.equal(blob.toString('base64'), base64, how);
  }
});
