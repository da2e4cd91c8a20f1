import { execFile } from 'node:child_process';
import { readFile } from 'node:fs/promises';
import { promisify } from 'node:util';
import t from 'tap';
import { generateKeyPair, publicKeyOf } from 'tunnelpool';
import { keyForms, PASSPHRASE, PASTES, rewrite } from '../../fixtures/key-forms.js';
import { makeKey, sshKeygen } from '../../fixtures/keys.js';
import { logIn } from '../../fixtures/logins.js';
import { fails, own } from '../../fixtures/scene.js';
import { fileWith, hostBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';

const sshd = await own(t, startSshd());
const keygenLine = (privateKey) => sshKeygen('-y', '-f', fileWith(privateKey)).trimEnd();

for (const [type, size] of [
  [undefined, /^256 .*\(ED25519\)$/m],
  ['rsa', /^3072 .*\(RSA\)$/m],
]) {
  t.test(`ssh-keygen, ssh and sshd take a new ${type ?? 'default'} key`, async (t) => {
    const { privateKey, publicKey, fingerprint } = await generateKeyPair({ type, comment: 'café at acme' });
    t.match(publicKey, /^ssh-\w+ AAAA\S+ café at acme$/);
    t.equal(keygenLine(privateKey), publicKey);
    t.equal(await publicKeyOf(privateKey), publicKey);
    const listed = sshKeygen('-l', '-f', fileWith(publicKey));
    t.match(listed, size);
    t.match(listed, ` ${fingerprint} `);

    sshd.authorize(publicKey);
    await t.resolves(logIn(sshd, { auth: { privateKey } }));
    const config = sshConfig(...hostBlock('node', sshd, `IdentityFile ${fileWith(privateKey)}`));
    t.equal((await promisify(execFile)('ssh', ['-F', config, '-n', 'node', 'echo in'])).stdout, 'in\n');
  });
}

t.test('every key is whole, with each length of padding and with a zero as its first byte', async (t) => {
  for (let length = 0; length < 8; length++) {
    const { privateKey, publicKey } = await generateKeyPair({ comment: 'x'.repeat(length) });
    t.equal(keygenLine(privateKey), publicKey);
  }
  let pair;
  do pair = await generateKeyPair();
  while (Buffer.from(pair.publicKey.split(' ')[1], 'base64').at(-32) !== 0);
  t.equal(keygenLine(pair.privateKey), pair.publicKey);
});

t.test('publicKeyOf reads each form of a key, however it was pasted', async (t) => {
  const forms = keyForms('ed25519');
  for (const { name, text, passphrase, publicKey } of forms)
    t.equal(await publicKeyOf(text, { passphrase }), publicKey, name);
  const { privateKey, publicKey } = await generateKeyPair({ comment: 'ann@laptop' });
  for (const [how, paste] of Object.entries(PASTES))
    t.equal(await publicKeyOf(paste(privateKey)), publicKey, how);
  for (const key of [makeKey({ type: 'ecdsa', format: 'PKCS8' }), makeKey({ type: 'rsa', format: 'PEM' })])
    t.equal(await publicKeyOf(new TextEncoder().encode(key.privateKey)), key.publicKey);
});

t.test('a comment cannot add a line to authorized_keys', async (t) => {
  const key = makeKey();
  const comment = `first\n${makeKey().publicKey}`;
  await fails(t, generateKeyPair({ comment }), { reason: 'config', option: 'comment' }, /line break/);
  sshKeygen('-c', '-C', comment, '-f', key.path);
  t.equal(await publicKeyOf(await readFile(key.path)), `${key.publicKey} ${comment.replace('\n', '\\x0a')}`);
});

t.test('a mistake is named, with the option at fault', async (t) => {
  const key = makeKey();
  const locked = rewrite(key, PASSPHRASE);
  for (const [call, option, message] of [
    [() => generateKeyPair({ type: 'dsa' }), 'type', /"ed25519" or "rsa"/],
    [() => generateKeyPair({ bits: 4096 }), 'bits', /unknown option/],
    [() => generateKeyPair({ comment: 'x'.repeat(1025) }), 'comment', /longer than/],
    [() => publicKeyOf(undefined), 'privateKey', /contents/],
    [() => publicKeyOf(''), 'privateKey', /is empty/],
    [() => publicKeyOf(key.publicKey), 'privateKey', /is a public key/],
    [() => publicKeyOf(key.path), 'privateKey', /looks like a path/],
    [() => publicKeyOf(key.privateKey.slice(0, 200)), 'privateKey', /cut short/],
    [() => publicKeyOf('A'.repeat(2 ** 20)), 'privateKey', /larger than/],
    [() => publicKeyOf(locked), 'passphrase', /no passphrase/],
    [() => publicKeyOf(locked, { passphrase: 'other' }), 'passphrase', /passphrase is wrong/],
  ])
    await fails(t, call(), { reason: 'config', option }, message);
});

t.test('neither call holds the event loop', async (t) => {
  const key = makeKey();
  const locked = rewrite(key, PASSPHRASE, '-a', '32');
  const { cpuMs } = await longestStall(async () => {
    await generateKeyPair({ type: 'rsa' });
    t.equal(await publicKeyOf(locked, { passphrase: PASSPHRASE }), key.publicKey);
  });
  t.ok(cpuMs < TURN_LIMIT_MS, `${cpuMs} ms`);
});
