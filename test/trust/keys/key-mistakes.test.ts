import { generateKeyPairSync } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { inspect } from 'node:util';
import t from 'tap';
import { encode } from '../../../dist/core/encoding.js';
import { Keyring } from '../../../dist/trust/credentials/keyring.js';
import { certify, keyForms, openssl, PASSPHRASE, rewrite, toPutty } from '../../fixtures/key-forms.js';
import { fileWith } from '../../fixtures/ssh-client.js';
import { makeKey, sshKeygen } from '../../fixtures/keys.js';

const key = makeKey();
const rsa = makeKey({ type: 'rsa', format: 'PEM' });
const authority = makeKey();

async function refuses(t, auth, message) {
  let error;
  try {
    await new Keyring().source(auth).unlockKeys?.(new AbortController().signal);
  } catch (thrown) {
    error = thrown;
  }
  t.match(error, { reason: 'config', message }, String(message));
  const shown = inspect(error, { depth: 9, showHidden: true });
  const secrets = [auth?.privateKey, auth?.passphrase, auth?.password].flatMap(
    (secret) => String(secret ?? '').match(/[A-Za-z\d+/]{16}|hunter2|987654/g) ?? [],
  );
  t.same(
    secrets.filter((secret) => shown.includes(secret)),
    [],
    'shows no secret',
  );
}

function armour(bytes) {
  return `-----BEGIN OPENSSH PRIVATE KEY-----\n${bytes.toString('base64')}\n-----END OPENSSH PRIVATE KEY-----\n`;
}

t.test('names what was given in place of a private key', async (t) => {
  const cases = [
    [key.publicKey, /^auth.privateKey is a public key/],
    [rsa.publicKey.split(' ')[1], /is a public key/],
    [Buffer.from(key.publicKey).toString('base64'), /is a public key/],
    ...['RFC4716', 'PEM', 'PKCS8'].map((form) => [
      sshKeygen('-e', '-m', form, '-f', rsa.path),
      /is a public key/,
    ]),
    [certify(authority, key), /is a certificate/],
    [openssl(['req', '-x509', '-key', rsa.path, '-subj', '/CN=test']), /X.509/],
    ...[key.path, '~/.ssh/work', './deploy', 'C:\\keys\\new', 'prod.pem', 'id_rsa'].map((path) => [
      path,
      /a path/,
    ]),
    ['', /is empty/],
    [' \n', /is empty/],
    ['hunter2', /is not a private key/],
    ['---- BEGIN SSH2 ENCRYPTED PRIVATE KEY ----\nP2/56w==', /ssh-keygen -i/],
    [key.privateKey + ' '.repeat(128 * 1024), /larger than 128 KiB/],
    [undefined, /auth.privateKey must be the file's contents.*not undefined/],
  ];
  for (const [privateKey, message] of cases) await refuses(t, { privateKey }, message);
});

t.test('names a missing or wrong passphrase, and a key cut short, in every form', async (t) => {
  for (const { text, passphrase } of keyForms('ecdsa-256')) {
    const lines = text.trimEnd().split('\n');
    await refuses(t, { privateKey: text.slice(0, -70), passphrase }, /cut short/);
    await refuses(t, { privateKey: lines[0], passphrase }, /cut short/);
    await refuses(
      t,
      { privateKey: lines.toSpliced(-2, 1).join('\n'), passphrase },
      /cut short|damaged|is wrong/,
    );
    if (!passphrase) continue;
    await refuses(t, { privateKey: text }, /encrypted, and no passphrase/);
    await refuses(t, { privateKey: text, passphrase: 'hunter2' }, /passphrase is wrong$/);
    await refuses(t, { privateKey: text, passphrase: `${passphrase}\n` }, /is wrong.*line break/);
  }
  await refuses(t, { privateKey: key.privateKey.replace(/^.*\n/, '') }, /BEGIN line is missing/);
});

t.test('names a form that is out of reach, and the command that helps', async (t) => {
  await refuses(t, { privateKey: toPutty(key, 3, PASSPHRASE), passphrase: PASSPHRASE }, /Argon2.*puttygen/);
  const magic = Buffer.from('openssh-key-v1\0');
  const hardware = encode('none', 'none', '', 1, encode('sk-ssh-ed25519@openssh.com', 'x', 'ssh:'), 'handle');
  await refuses(t, { privateKey: armour(Buffer.concat([magic, hardware])) }, /hardware.*ssh-add/);
  const slow = Buffer.from(rewrite(key, PASSPHRASE).replace(/^-.*$/gm, ''), 'base64');
  slow.writeUInt32BE(5000, slow.indexOf('bcrypt') + 'bcrypt'.length + 4 + 4 + 16);
  await refuses(t, { privateKey: armour(slow), passphrase: PASSPHRASE }, /5000 rounds.*ssh-keygen -p/);
  await refuses(
    t,
    { privateKey: openssl(['genpkey', '-algorithm', 'ed448']) },
    /ED448.*ssh-keygen -t ed25519/,
  );
  await refuses(t, { privateKey: openssl(['ecparam', '-genkey', '-name', 'secp256k1']) }, /SECP256K1/);
  await refuses(t, { privateKey: openssl(['genrsa', '512']) }, /512 bits/);
  const legacy = [
    '-v1',
    'PBE-MD5-DES',
    '-provider',
    'legacy',
    '-provider',
    'default',
    '-passout',
    'pass:hunter2',
  ];
  const retired = openssl(['pkcs8', '-topk8', '-in', rsa.path, ...legacy]);
  await refuses(t, { privateKey: retired, passphrase: 'hunter2' }, /retired.*openssl pkey/);
});

t.test('names a certificate that cannot work', async (t) => {
  const { privateKey } = key;
  const cases = [
    [certify(authority, rsa), /^auth.certificate is for another key/],
    [certify(authority, key, '-h'), /host certificate/],
    [certify(authority, key).slice(0, 300), /damaged/],
    [readFileSync(`${key.path}.pub`), /not an OpenSSH certificate/],
    [`${key.path}-cert.pub`, /a path/],
  ];
  for (const [certificate, message] of cases) await refuses(t, { privateKey, certificate }, message);
});

t.test('names a credential of the wrong shape', async (t) => {
  const cases = [
    [key.privateKey, /auth must be \{ privateKey \}/],
    [Buffer.from(key.privateKey), /auth must be \{ privateKey \}/],
    [null, /not null/],
    [[], /at least one credential/],
    [{}, /needs one of/],
    [Promise.resolve({ password: 'a' }), /is a promise/],
    [[{ password: 'a' }, { key: 'b' }], /unknown option "key" in auth\[1\]/],
    [{ privateKey: key.privateKey, password: 'hunter2' }, /both privateKey and password.*array/],
    [{ password: 'a', passphrase: 'hunter2' }, /passphrase goes with privateKey/],
    [{ password: 987654 }, /password must be a string/],
    [{ privateKey: key.privateKey, passphrase: 987654 }, /passphrase must be a string/],
    [{ agent: undefined }, /auth.agent must be a string/],
    [{ agent: '/a', publicKeys: ['ssh-rsa AAAA'] }, /publicKeys\[0\] is not the whole line/],
    [{ keyboardInteractive: true }, /must be a function/],
  ];
  for (const [auth, message] of cases) await refuses(t, auth, message);
});

t.test('an encrypted key that is too small is told so, and not that its passphrase is wrong', async (t) => {
  const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 1023 });
  const pem = (encryption) => privateKey.export({ type: 'pkcs1', format: 'pem', ...encryption });
  const putty = toPutty({ path: fileWith(pem()) }, 2, PASSPHRASE);
  for (const form of [putty, pem({ cipher: 'aes-128-cbc', passphrase: PASSPHRASE })]) {
    await refuses(t, { privateKey: form, passphrase: PASSPHRASE }, /RSA key of 1023 bits/);
    await refuses(t, { privateKey: form, passphrase: 'hunter2' }, /passphrase is wrong/);
  }
});
