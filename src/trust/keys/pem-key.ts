// The forms that OpenSSL reads: PKCS#1, SEC 1 and PKCS#8, plain or encrypted. OpenSSL does whatever work a
// file asks of it, so it gets only keys whose size and cost we have seen.
import { createPrivateKey, type KeyObject } from 'node:crypto';
import { algorithmOf, type DerValue, fieldsOf, INTEGER, OCTET_STRING, readDer, SEQUENCE } from './der.js';
import { pairOf, type KeyPair } from './key-pair.js';
import {
  cutShort,
  damaged,
  KeyProblem,
  missingPassphrase,
  unsupportedType,
  wrongPassphrase,
} from './key-problem.js';
import { LockedKey } from './locked-key.js';
import { decodeBase64 } from './pasted-text.js';
import { decryptPem, type Encryption, iterationsOf, pkcs8Encryption } from './pem-encryption.js';

/** With no line break after it, only the cipher tells where the IV ends. */
const ENCRYPTION_HEADERS =
  /^Proc-Type:4,ENCRYPTEDDEK-Info:((?:DES|BF|CAST|IDEA|RC2)[\w-]*,[\da-f]{16}|[\w-]+,[\da-f]{32})/i;

const KEY_TYPES = new Map([
  ['1.2.840.113549.1.1.1', 'rsa'],
  ['1.2.840.113549.1.1.10', 'rsa-pss'],
  ['1.2.840.10040.4.1', 'dsa'],
  ['1.2.840.10045.2.1', 'ec'],
  ['1.3.101.110', 'x25519'],
  ['1.3.101.111', 'x448'],
  ['1.3.101.112', 'ed25519'],
  ['1.3.101.113', 'ed448'],
]);
const MAX_RSA_BYTES = 20 * 1024;
/** About twice the largest: RSA of 16,384 bits, and P-521 with its curve spelled out. */
const MAX_BYTES = new Map([
  ['rsa', MAX_RSA_BYTES],
  ['ec', 1536],
  ['ed25519', 1536],
]);

/** OpenSSL takes under 20 ms for these, and writes 2,048. */
const MAX_BLOCKING_ITERATIONS = 10_000;

function orUndefined<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

/** The length that a DER sequence claims, with its header. */
function derLength(bytes: Buffer): number | undefined {
  return bytes[0] === SEQUENCE ? orUndefined(() => readDer(bytes).size) : undefined;
}

function formOf(bytes: Buffer): { form: 'pkcs1' | 'sec1' | 'pkcs8'; type: string } | undefined {
  const [version, second] = fieldsOf(readDer(bytes));
  if (version?.tag !== INTEGER) return undefined;
  if (second?.tag === INTEGER) return { form: 'pkcs1', type: 'rsa' };
  if (second?.tag === OCTET_STRING) return { form: 'sec1', type: 'ec' };
  return { form: 'pkcs8', type: KEY_TYPES.get(algorithmOf(second)[0]) ?? '' };
}

function readPlain(bytes: Buffer): KeyPair | undefined {
  const { form, type = '' } = orUndefined(() => formOf(bytes)) ?? {};
  if (!form) return undefined;
  const [size, maxBytes] = [readDer(bytes).size, MAX_BYTES.get(type)];
  if (maxBytes === undefined) throw unsupportedType(type);
  if (size > maxBytes) {
    throw new KeyProblem(`holds ${size} bytes, more than any ${type.toUpperCase()} key that SSH takes`);
  }
  const key = orUndefined((): KeyObject => createPrivateKey({ key: bytes, format: 'der', type: form }));
  return key && pairOf(key);
}

function readDecrypted(bytes: Buffer, passphrase: string): KeyPair {
  const pair = readPlain(bytes);
  if (!pair) throw wrongPassphrase(passphrase);
  return pair;
}

/** For ciphers that only OpenSSL reads: AES key wrap, and the retired ones where Node has its legacy provider. */
function readRare(bytes: Buffer, scheme: DerValue, passphrase: string): KeyPair | undefined {
  const key = orUndefined(() => {
    if (bytes.length > MAX_RSA_BYTES || iterationsOf(scheme) > MAX_BLOCKING_ITERATIONS) return undefined;
    return createPrivateKey({ key: bytes, format: 'der', type: 'pkcs8', passphrase });
  });
  return key && pairOf(key);
}

function readPlainOrLocked(bytes: Buffer, passphrase: string): KeyPair | LockedKey | undefined {
  const [scheme, secret] = orUndefined((): DerValue[] => fieldsOf(readDer(bytes))) ?? [];
  if (scheme?.tag !== SEQUENCE || secret?.tag !== OCTET_STRING) return readPlain(bytes);
  if (!passphrase) throw missingPassphrase();
  let encryption: Encryption;
  try {
    encryption = pkcs8Encryption(scheme, passphrase);
  } catch (problem) {
    const pair = readRare(bytes, scheme, passphrase);
    if (pair) return pair;
    throw problem;
  }
  const { derivation, decrypt } = encryption;
  return new LockedKey(derivation, (derived) => readDecrypted(decrypt(secret.body, derived), passphrase));
}

/** `kind` is the word before PRIVATE KEY, if any. `body` has no white space. */
export function readPemKey(kind: string, body: string, passphrase: string): KeyPair | LockedKey {
  const [headers = '', cipher] = ENCRYPTION_HEADERS.exec(body) ?? [];
  const bytes = decodeBase64(body.slice(headers.length));
  if (!bytes) throw damaged();
  if (cipher ? bytes.length % 8 !== 0 : bytes.length < (derLength(bytes) ?? 0)) throw cutShort();
  if ((cipher !== undefined || kind === 'ENCRYPTED') && !passphrase) throw missingPassphrase();
  if (cipher) return readDecrypted(decryptPem(cipher, bytes, passphrase), passphrase);
  const key = readPlainOrLocked(bytes, passphrase);
  if (!key) throw damaged();
  return key;
}

/** A key with no BEGIN line to tell its form. */
export function readDerKey(bytes: Buffer, passphrase: string): KeyPair | LockedKey | undefined {
  return derLength(bytes) === bytes.length ? readPlainOrLocked(bytes, passphrase) : undefined;
}
