// OpenSSH's own format for private keys: PROTOCOL.key in its sources.
import { createDecipheriv, randomInt } from 'node:crypto';
import { encode, Reader } from '../../core/encoding.js';
import { checkKeyType, curveOf, ecdsaPair, ed25519Pair, rsaPair, type KeyPair } from './key-pair.js';
import {
  cutShort,
  damaged,
  KeyProblem,
  missingPassphrase,
  orUndefined,
  wrongPassphrase,
} from './key-problem.js';
import { LockedKey } from './work/derivation.js';

const MAGIC = Buffer.from('openssh-key-v1\0');

interface Cipher {
  name: string;
  keyBytes: number;
  ivBytes: number;
  /** Makes the IV at which the stream under an authenticated cipher starts. */
  start?: (iv: Buffer) => Buffer;
}

// The authenticated ciphers are read as plain streams. Their tag adds nothing to the check that the key's
// halves match, and node:crypto lacks OpenSSH's way to make Poly1305's.
const gcmStart = (iv: Buffer): Buffer => Buffer.concat([iv, Buffer.of(0, 0, 0, 2)]);
const chachaStart = (): Buffer => Buffer.concat([Buffer.of(1)], 16);

const CIPHERS = new Map<string, Cipher>([
  ...[128, 192, 256].flatMap((bits) =>
    ['ctr', 'cbc'].map((mode): [string, Cipher] => [
      `aes${bits}-${mode}`,
      { name: `aes-${bits}-${mode}`, keyBytes: bits / 8, ivBytes: 16 },
    ]),
  ),
  ['3des-cbc', { name: 'des-ede3-cbc', keyBytes: 24, ivBytes: 8 }],
  ['aes128-gcm@openssh.com', { name: 'aes-128-ctr', keyBytes: 16, ivBytes: 12, start: gcmStart }],
  ['aes256-gcm@openssh.com', { name: 'aes-256-ctr', keyBytes: 32, ivBytes: 12, start: gcmStart }],
  // Of its 64 bytes of key, the second half is for packet lengths.
  ['chacha20-poly1305@openssh.com', { name: 'chacha20', keyBytes: 32, ivBytes: 32, start: chachaStart }],
]);

export function isOpenSshKey(bytes: Buffer): boolean {
  return bytes.subarray(0, MAGIC.length).equals(MAGIC);
}

function readEnvelope(bytes: Buffer): { cipher: string; kdf: Buffer; publicBlob: Buffer; secret: Buffer } {
  const reader = new Reader(bytes.subarray(MAGIC.length));
  try {
    const [cipher, , kdf] = [reader.text(), reader.text(), reader.bytes(), reader.uint32()];
    return { cipher, kdf, publicBlob: reader.bytes(), secret: reader.bytes() };
  } catch {
    throw cutShort();
  }
}

function decrypt(secret: Buffer, cipher: Cipher, derived: Buffer): Buffer {
  const [key, iv] = [derived.subarray(0, cipher.keyBytes), derived.subarray(cipher.keyBytes)];
  const decipher = createDecipheriv(cipher.name, key, cipher.start?.(iv) ?? iv).setAutoPadding(false);
  return Buffer.concat([decipher.update(secret), decipher.final()]);
}

function readPair(reader: Reader): KeyPair {
  const type = reader.text();
  const next = (): Buffer => reader.bytes();
  const curve = curveOf(type);
  if (curve) {
    const [, point, scalar] = [next(), next(), next()];
    return ecdsaPair(curve, scalar, point);
  }
  if (type === 'ssh-rsa')
    return rsaPair({ n: next(), e: next(), d: next(), qi: next(), p: next(), q: next() });
  const [point, seedAndPoint] = [next(), next()];
  return ed25519Pair(seedAndPoint.subarray(0, 32), point);
}

/** The format keeps the public half in the clear, in front of what is encrypted. */
export function publicHalfOf(bytes: Buffer): Buffer {
  return readEnvelope(bytes).publicBlob;
}

export function readOpenSshKey(bytes: Buffer, passphrase: string): KeyPair | LockedKey {
  if (!isOpenSshKey(bytes)) throw damaged();
  const { cipher: cipherName, kdf, publicBlob, secret } = readEnvelope(bytes);
  checkKeyType(new Reader(publicBlob).text());
  const open = (plain: Buffer): KeyPair => {
    const reader = new Reader(plain);
    const [check, checkAgain] = [reader.uint32(), reader.uint32()];
    if (check !== checkAgain) throw cipherName === 'none' ? damaged() : wrongPassphrase(passphrase);
    const pair = readPair(reader);
    if (!pair.publicBlob.equals(publicBlob)) throw damaged();
    return { ...pair, comment: orUndefined(() => reader.text()) };
  };
  if (cipherName === 'none') return open(secret);

  const cipher = CIPHERS.get(cipherName);
  if (!cipher) {
    throw new KeyProblem(
      'is encrypted with an unknown cipher. Convert it with: ssh-keygen -p -Z aes256-ctr -f FILE',
    );
  }
  if (!passphrase) throw missingPassphrase();
  const options = new Reader(kdf);
  const [salt, rounds] = [options.bytes(), options.uint32()];
  const length = cipher.keyBytes + cipher.ivBytes;
  return new LockedKey(
    { kind: 'bcrypt', password: Buffer.from(passphrase), salt, rounds, length },
    (derived) => open(decrypt(secret, cipher, derived)),
  );
}

/** An unencrypted key's file. `fields` are those that `readPair` reads after the type. */
export function writeOpenSshKey({ type, publicBlob }: KeyPair, fields: Buffer[], comment: string): string {
  const check = randomInt(2 ** 32);
  const secret = encode(check, check, type, ...fields, comment);
  const padding = Buffer.of(1, 2, 3, 4, 5, 6, 7).subarray(0, (8 - (secret.length % 8)) % 8);
  const envelope = encode('none', 'none', '', 1, publicBlob, Buffer.concat([secret, padding]));
  const lines = Buffer.concat([MAGIC, envelope])
    .toString('base64')
    .replace(/.{1,70}/g, '$&\n');
  const armour = (word: string): string => `-----${word} OPENSSH PRIVATE KEY-----\n`;
  return armour('BEGIN') + lines + armour('END');
}
