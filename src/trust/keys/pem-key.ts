// The forms that OpenSSL reads: PKCS#1, SEC 1 and PKCS#8, plain or encrypted.
import { createPrivateKey, type KeyObject } from 'node:crypto';
import { codeOf } from '../../core/errors.js';
import { pairOf, type KeyPair } from './key-pair.js';
import { cutShort, damaged, KeyProblem, missingPassphrase, wrongPassphrase } from './key-problem.js';
import { decodeBase64 } from './pasted-text.js';

/** With no line break after it, only the cipher tells where the IV ends. */
const ENCRYPTION_HEADERS =
  /^Proc-Type:4,ENCRYPTEDDEK-Info:((?:DES|BF|CAST|IDEA|RC2)[\w-]*,[\da-f]{16}|[\w-]+,[\da-f]{32})/i;

/** The length that a DER sequence claims, with its header. */
function derLength(bytes: Buffer): number | undefined {
  if (bytes.length < 4 || bytes[0] !== 0x30) return undefined;
  const first = bytes.readUInt8(1);
  if (first < 0x80) return 2 + first;
  if (first === 0x81) return 3 + bytes.readUInt8(2);
  return first === 0x82 ? 4 + bytes.readUInt16BE(2) : undefined;
}

/** `kind` is the word before PRIVATE KEY, if any. `body` has no white space. */
export function readPemKey(kind: string, body: string, passphrase: string): KeyPair {
  const [headers = '', cipher] = ENCRYPTION_HEADERS.exec(body) ?? [];
  const bytes = decodeBase64(body.slice(headers.length));
  if (!bytes) throw damaged();
  if (cipher ? bytes.length % 8 !== 0 : bytes.length < (derLength(bytes) ?? 0)) throw cutShort();
  const encrypted = cipher !== undefined || kind === 'ENCRYPTED';
  if (encrypted && !passphrase) throw missingPassphrase();

  const label = `${kind} PRIVATE KEY`.trim();
  const pem = [
    `-----BEGIN ${label}-----`,
    ...(cipher ? ['Proc-Type: 4,ENCRYPTED', `DEK-Info: ${cipher}`, ''] : []),
    ...(bytes.toString('base64').match(/.{1,64}/g) ?? []),
    `-----END ${label}-----\n`,
  ].join('\n');
  let key: KeyObject;
  try {
    key = createPrivateKey({ key: pem, passphrase });
  } catch (thrown) {
    if (!encrypted) throw damaged();
    if (codeOf(thrown) !== 'ERR_OSSL_EVP_UNSUPPORTED') throw wrongPassphrase(passphrase);
    throw new KeyProblem(
      'is encrypted with a cipher that OpenSSL 3 has retired. Convert it with: ' +
        'openssl pkey -provider legacy -provider default -aes256 -in FILE -out NEW_FILE',
    );
  }
  return pairOf(key);
}

/** A key with no BEGIN line to tell its form. */
export function readDerKey(bytes: Buffer, passphrase: string): KeyPair | undefined {
  if (derLength(bytes) !== bytes.length) return undefined;
  for (const type of ['pkcs8', 'pkcs1', 'sec1'] as const) {
    let key: KeyObject;
    try {
      key = createPrivateKey({ key: bytes, format: 'der', type, passphrase: passphrase || undefined });
    } catch (thrown) {
      if (codeOf(thrown) === 'ERR_MISSING_PASSPHRASE') throw missingPassphrase();
      if (codeOf(thrown)?.endsWith('BAD_DECRYPT')) throw wrongPassphrase(passphrase);
      continue;
    }
    return pairOf(key);
  }
  return undefined;
}
