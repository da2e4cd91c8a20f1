// How OpenSSL's forms are encrypted: PKCS#8 (RFC 8018, 7914 and 7292), and PEM's older DEK-Info header.
import { type CipherInfo, createDecipheriv, createHash, getCipherInfo } from 'node:crypto';
import { bodyOf, type DerValue, fieldsOf, idOf, numberOf, OCTET_STRING, SEQUENCE } from './der.js';
import { damaged, KeyProblem, wrongPassphrase } from './key-problem.js';
import type { Derivation } from './work/algorithms.js';

const PBES2 = '1.2.840.113549.1.5.13';
const PBKDF2 = '1.2.840.113549.1.5.12';
const SCRYPT = '1.3.6.1.4.1.11591.4.11';
/** OpenSSL finds a cipher by its object identifier. BoringSSL, as in Electron, needs its name. */
const PBES2_CIPHERS = new Map([
  ['2.16.840.1.101.3.4.1.2', 'aes-128-cbc'],
  ['2.16.840.1.101.3.4.1.22', 'aes-192-cbc'],
  ['2.16.840.1.101.3.4.1.42', 'aes-256-cbc'],
  ['1.2.840.113549.3.7', 'des-ede3-cbc'],
]);
const PKCS12_CIPHERS = new Map([
  ['1.2.840.113549.1.12.1.3', 'des-ede3-cbc'],
  ['1.2.840.113549.1.12.1.4', 'des-ede-cbc'],
]);
const HMACS = new Map(
  ['md5', 'sha1', 'sha224', 'sha256', 'sha384', 'sha512', 'sha512-224', 'sha512-256'].map((digest, index) => [
    `1.2.840.113549.2.${6 + index}`,
    digest,
  ]),
);

interface Encryption {
  derivation: Derivation;
  decrypt: (secret: Buffer, derived: Buffer) => Buffer;
}

function retired(): KeyProblem {
  return new KeyProblem(
    'is encrypted with a rare or retired cipher. Convert it with: ' +
      'openssl pkey -provider legacy -provider default -aes256 -in FILE -out NEW_FILE',
  );
}

/** OpenSSL still lists the ciphers that it has retired, so only a trial tells. */
function usableCipher(name: string): CipherInfo {
  const cipher = getCipherInfo(name);
  if (!cipher) throw damaged();
  try {
    createDecipheriv(cipher.name, Buffer.alloc(cipher.keyLength), Buffer.alloc(cipher.ivLength ?? 0));
  } catch {
    throw retired();
  }
  return cipher;
}

function decrypt(cipher: CipherInfo, key: Buffer, iv: Buffer, secret: Buffer, passphrase: string): Buffer {
  const decipher = createDecipheriv(cipher.name, key, iv.subarray(0, cipher.ivLength ?? 0));
  try {
    return Buffer.concat([decipher.update(secret), decipher.final()]);
  } catch {
    throw wrongPassphrase(passphrase);
  }
}

/** `header` is what follows `DEK-Info:`. Its key takes one round of MD5, so it costs nothing. */
export function decryptPem(header: string, secret: Buffer, passphrase: string): Buffer {
  const [name = '', hex = ''] = header.split(',');
  const [cipher, iv] = [usableCipher(name), Buffer.from(hex, 'hex')];
  const blocks: Buffer[] = [];
  while (blocks.length * 16 < cipher.keyLength) {
    const hash = createHash('md5').update(blocks.at(-1) ?? '');
    blocks.push(hash.update(passphrase).update(iv.subarray(0, 8)).digest());
  }
  return decrypt(cipher, Buffer.concat(blocks, cipher.keyLength), iv, secret, passphrase);
}

/** The length is the cipher's. The one that a file may state is not heeded, so it cannot add to the cost. */
function pbes2Derivation(kdf: DerValue | undefined, password: Buffer, length: number): Derivation {
  const [id, parameters] = [idOf(kdf), fieldsOf(kdf)[1]];
  const [salt, cost, ...rest] = fieldsOf(parameters);
  const common = { password, salt: bodyOf(salt, OCTET_STRING), length };
  if (id === SCRYPT) {
    return { kind: 'scrypt', ...common, N: numberOf(cost), r: numberOf(rest[0]), p: numberOf(rest[1]) };
  }
  const hmac = rest.find(({ tag }) => tag === SEQUENCE);
  const digest = hmac ? HMACS.get(idOf(hmac)) : 'sha1';
  if (id !== PBKDF2 || !digest) throw damaged();
  return { kind: 'pbkdf2', ...common, rounds: numberOf(cost), digest };
}

/** Reads the first field of an EncryptedPrivateKeyInfo. */
export function pkcs8Encryption(scheme: DerValue | undefined, passphrase: string): Encryption {
  const [id, parameters] = [idOf(scheme), fieldsOf(scheme)[1]];
  if (id === PBES2) {
    const [kdf, encryption] = fieldsOf(parameters);
    const cipherId = idOf(encryption);
    const cipher = usableCipher(PBES2_CIPHERS.get(cipherId) ?? cipherId);
    // OpenSSL writes junk as the parameters of key wrap, and those of RC2 are more than an IV.
    if (cipher.mode === 'wrap') throw retired();
    const [, iv] = fieldsOf(encryption);
    if (iv?.tag === SEQUENCE) throw retired();
    return {
      derivation: pbes2Derivation(kdf, Buffer.from(passphrase), cipher.keyLength),
      decrypt: (secret, key) => decrypt(cipher, key, iv?.body ?? Buffer.alloc(0), secret, passphrase),
    };
  }
  // The other schemes of PKCS#12, and all of PBES1, use single DES, RC2 or RC4.
  const name = PKCS12_CIPHERS.get(id);
  if (!name) throw /^1\.2\.840\.113549\.1\.(?:5|12\.1)\./.test(id) ? retired() : damaged();
  const cipher = usableCipher(name);
  const [salt, rounds] = fieldsOf(parameters);
  const length = cipher.keyLength;
  const password = Buffer.from(`${passphrase}\0`, 'utf16le').swap16();
  return {
    derivation: {
      kind: 'pkcs12',
      password,
      salt: bodyOf(salt, OCTET_STRING),
      rounds: numberOf(rounds),
      length,
    },
    decrypt: (secret, both) =>
      decrypt(cipher, both.subarray(0, length), both.subarray(length), secret, passphrase),
  };
}
