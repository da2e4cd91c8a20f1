// The forms that OpenSSL reads: PKCS#1, SEC 1 and PKCS#8, plain or encrypted. OpenSSL does whatever work a
// file asks of it, so it gets only keys whose size and cost we have seen. That is why we decrypt them ourselves.
import { createPrivateKey, type KeyObject } from 'node:crypto';
import { type DerValue, fieldsOf, idOf, INTEGER, OCTET_STRING, readDer, SEQUENCE } from './der.js';
import { pairOf, type KeyPair } from './key-pair.js';
import {
  cutShort,
  damaged,
  KeyProblem,
  missingPassphrase,
  orUndefined,
  unsupportedType,
  wrongPassphrase,
} from './key-problem.js';
import { LockedKey } from './work/derivation.js';
import { decodeBase64 } from './pasted-text.js';
import { decryptPem, pkcs8Encryption } from './pem-encryption.js';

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
/** About twice the largest: RSA of 16,384 bits, and P-521 with its curve spelled out. */
const MAX_BYTES = new Map([
  ['rsa', 20 * 1024],
  ['ec', 1536],
  ['ed25519', 1536],
]);

/** The length that a DER sequence claims, with its header. */
function derLength(bytes: Buffer): number | undefined {
  return bytes[0] === SEQUENCE ? orUndefined(() => readDer(bytes).size) : undefined;
}

function formOf(bytes: Buffer): { form: 'pkcs1' | 'sec1' | 'pkcs8'; type: string } | undefined {
  const [version, second] = fieldsOf(readDer(bytes));
  if (version?.tag !== INTEGER) return undefined;
  if (second?.tag === INTEGER) return { form: 'pkcs1', type: 'rsa' };
  if (second?.tag === OCTET_STRING) return { form: 'sec1', type: 'ec' };
  return { form: 'pkcs8', type: KEY_TYPES.get(idOf(second)) ?? '' };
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

function readPlainOrLocked(bytes: Buffer, passphrase: string): KeyPair | LockedKey | undefined {
  const [scheme, secret] = orUndefined((): DerValue[] => fieldsOf(readDer(bytes))) ?? [];
  if (scheme?.tag !== SEQUENCE || secret?.tag !== OCTET_STRING) return readPlain(bytes);
  if (!passphrase) throw missingPassphrase();
  const { derivation, decrypt } = pkcs8Encryption(scheme, passphrase);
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
