import { createCipheriv, createHash, pbkdf2Sync } from 'node:crypto';
import t from 'tap';
import { openssl, PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import {
  bcryptKey,
  der,
  id,
  integer,
  largestRsaKey,
  octets,
  pbeKey,
  pbkdf2Key,
  pem,
  scryptKey,
  sequence,
} from './costly-keys.js';
import { readKey } from './read-key.js';

const key = makeKey({ type: 'ecdsa', format: 'PEM' });
const huge = (bytes) => (1n << BigInt(8 * bytes)) - 1n;
const refuses = async (t, input, message) =>
  t.match(await readKey(input, 'secret'), message, String(message));

t.test('each way to stretch a passphrase opens what the tools write', async (t) => {
  const pkcs8 = (passphrase, flags) =>
    openssl(['pkcs8', '-topk8', '-passout', `pass:${passphrase}`, ...flags.split(' ')], key.privateKey);
  const long = `🔑${'long '.repeat(40)}`;
  const cases = [
    ...[
      '-v2 aes256',
      '-v2 aes256 -v2prf hmacWithSHA1',
      '-v2 aes128 -v2prf hmacWithSHA512',
      '-v2 des3 -v2prf hmacWithSHA384',
      '-v2 camellia192 -v2prf hmacWithSHA224',
      '-v1 PBE-SHA1-3DES',
      '-v1 PBE-SHA1-2DES',
    ].map((flags) => [flags, pkcs8(PASSPHRASE, `${flags} -iter 6000`), PASSPHRASE]),
    ...['-v2 aes192', '-v1 PBE-SHA1-3DES'].map((flags) => [
      `${flags}, long`,
      pkcs8(long, `${flags} -iter 6000`),
      long,
    ]),
    ['the most iterations', pkcs8(PASSPHRASE, '-iter 1000000'), PASSPHRASE],
    ['scrypt', pkcs8(PASSPHRASE, '-scrypt'), PASSPHRASE],
    ...['aes128-ctr', 'aes192-cbc', 'aes256-ctr', 'chacha20-poly1305@openssh.com'].map((cipher) => [
      cipher,
      rewrite(key, PASSPHRASE, '-a', '3', '-Z', cipher),
      PASSPHRASE,
    ]),
  ];
  await Promise.all(
    cases.map(async ([name, text, passphrase]) => {
      const [right, wrong] = await Promise.all([passphrase, 'other'].map((each) => readKey(text, each)));
      t.equal(right, key.publicKey, name);
      t.match(wrong, /passphrase is wrong$/);
    }),
  );
});

t.test('refuses a cost past its limit, in DER and under any label', async (t) => {
  const cases = [
    [pbkdf2Key(1_000_001), /1000001 iterations, and the limit is 1000000\..*openssl pkey/],
    [pbkdf2Key(2n ** 64n + 1n), /iterations, and the limit/],
    [pbkdf2Key(2048, 60_000), /salt of 60000 bytes/],
    [pbkdf2Key(0), /damaged/],
    [pbeKey(2 ** 31 - 1), /iterations, and the limit is 2000000/],
    [pbeKey(2 ** 31 - 1, '2a864886f70d010c0106'), /retired/],
    [pbeKey(2 ** 31 - 1, '2a864886f70d010503'), /retired/],
    [scryptKey(16_384, 8, 10_000), /scrypt cost.*limit is 1048576/],
    [scryptKey(2, 1, 200_000), /scrypt cost/],
    [scryptKey(2 ** 17, 8, 1), /scrypt over \d+ bytes/],
    [scryptKey(1000, 8, 1), /damaged/],
  ];
  for (const [bytes, message] of cases) {
    for (const input of [bytes, pem('ENCRYPTED', bytes), pem('', bytes), pem('RSA', bytes)])
      await refuses(t, input, message);
  }
  await refuses(t, bcryptKey(2 ** 32 - 1), /rounds, and the limit is 1024/);
  await refuses(t, bcryptKey(16, 60_000), /salt of 60000 bytes/);
  await refuses(t, bcryptKey(0), /damaged/);
});

t.test('a key under a rare cipher is never handed to OpenSSL unseen', async (t) => {
  const flags = ['-topk8', '-passout', 'pass:secret', '-v2', 'id-aes128-wrap-pad'];
  await refuses(t, openssl(['pkcs8', ...flags], key.privateKey), /rare or retired cipher.*openssl pkey/);
});

t.test('derives no more than the cipher needs, whatever length the file states', async (t) => {
  await refuses(t, pbkdf2Key(2048, 8, 2 ** 31 - 1), /passphrase is wrong/);
});

t.test('does no arithmetic on huge numbers, also where they are hidden by encryption', async (t) => {
  const pkcs8 = (algorithm, body) => sequence(integer(0), algorithm, der(0x04, body));
  const group = sequence(...[huge(20_000), huge(20_000), 2].map(integer));
  const rsa = (n, e) => sequence(...[0, n, e, 3, 3, 3, 1, 1, 1].map(integer));
  const curve = sequence(integer(1), sequence(id('2a8648ce3d0101'), integer(huge(40_000))));
  const cases = [
    [pkcs8(sequence(id('2a8648ce380401'), group), integer(huge(20_000))), /of type DSA/],
    [pkcs8(sequence(id('2a864886f70d010301'), group), integer(huge(20_000))), /of another type/],
    [sequence(integer(1), octets(60_000), der(0xa0, id('2b81040023'))), /more than any EC key/],
    [sequence(integer(1), octets(32), der(0xa0, curve)), /more than any EC key/],
    // Node aborts the process if it is asked for this key's curve.
    [sequence(integer(1), octets(40), der(0xa0, id('2a8648ce3d030107'))), /damaged/],
    [rsa(huge(60_000), 65537), /more than any RSA key/],
    [rsa(huge(4096), 65537), /RSA key of 32768 bits/],
    [rsa(huge(256), huge(19_000)), /damaged/],
    [pbkdf2Key(30_000_000), /limit|passphrase is wrong/],
  ];
  const [salt, iv] = [Buffer.alloc(8, 7), Buffer.alloc(16, 7)];
  const encrypt = (name, secret, bytes) => {
    const cipher = createCipheriv(name, secret, iv);
    return Buffer.concat([cipher.update(bytes), cipher.final()]);
  };
  const scheme = pbkdf2Key(1).subarray(3, -66);
  const headers = `Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,${iv.toString('hex')}\n\n`;
  for (const [bytes, message] of cases) {
    await refuses(t, bytes, message);
    const modern = encrypt('aes-256-cbc', pbkdf2Sync('secret', salt, 1, 32, 'sha1'), bytes);
    await refuses(t, sequence(scheme, der(0x04, modern)), message);
    const old = encrypt('aes-128-cbc', createHash('md5').update('secret').update(salt).digest(), bytes);
    await refuses(t, pem('RSA', old).replace('\n', `\n${headers}`), message);
  }
  await refuses(t, largestRsaKey(2n ** 521n - 1n), /exponent has 521 bits/);
});
