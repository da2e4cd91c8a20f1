// OpenSSH's user certificates: PROTOCOL.certkeys in its sources.
import { clip } from '../../core/text.js';
import { encode, Reader } from '../../core/encoding.js';
import { damaged, KeyProblem } from './key-problem.js';
import { decodeBase64, looksLikePath, pastedText, squeeze } from './pasted-text.js';
import { decodePublicKey, fingerprintOf, KEY_FIELDS } from './public-key.js';

const SUFFIX = '-cert-v01@openssh.com';
const USER_CERTIFICATE = 1;

/** A public key, or a certificate. */
export interface Identity {
  blob: Buffer;
  /** The bare key: for a certificate, the one that it vouches for. */
  keyBlob: Buffer;
}

export interface Certificate extends Identity {
  type: string;
  forUser: boolean;
  principals: string[];
  validFromMs: number;
  validUntilMs: number;
}

/** Throws a RangeError if `blob` is no whole certificate. */
function parse(blob: Buffer): Certificate {
  const reader = new Reader(blob);
  const type = reader.text();
  const keyType = type.replace(SUFFIX, type.startsWith('sk-') ? '@openssh.com' : '');
  const fields = KEY_FIELDS.get(keyType);
  if (!type.endsWith(SUFFIX) || !fields) throw new RangeError('not a certificate');
  const skip = (count: number): Buffer[] => Array.from({ length: count }, () => reader.bytes());
  const time = (): number => Number(reader.take(8).readBigUInt64BE()) * 1000;

  skip(1); // nonce
  const keyBlob = encode(keyType, ...skip(fields));
  reader.take(8); // serial
  const forUser = reader.uint32() === USER_CERTIFICATE;
  skip(1); // key id
  const names = new Reader(reader.bytes());
  const principals: string[] = [];
  while (names.remaining > 0) principals.push(names.text());
  const [validFromMs, validUntilMs] = [time(), time()];
  skip(5); // options, extensions, reserved, the authority's key, its signature
  // A comment may have run into the base64.
  const whole = blob.subarray(0, blob.length - reader.remaining);
  return { type, blob: whole, keyBlob, forUser, principals, validFromMs, validUntilMs };
}

function find(text: string): Buffer | undefined {
  const base64 = /-cert-v01@openssh\.com(AAAA[A-Za-z\d+/]+)/.exec(text)?.[1];
  return base64 === undefined ? undefined : Buffer.from(base64, 'base64');
}

/** Reads the text of a -cert.pub file, which must be for the key `keyBlob`, if given. Throws nothing but a KeyProblem. */
export function readCertificate(input: string | Buffer, keyBlob?: Buffer): Certificate {
  const text = squeeze(pastedText(input));
  const blob = find(text) ?? find(squeeze(pastedText(decodeBase64(text) ?? '')));
  if (!blob) {
    if (looksLikePath(input)) {
      throw new KeyProblem("looks like a path. Give the file's contents: fs.readFileSync(path)");
    }
    throw new KeyProblem(
      'is not an OpenSSH certificate. Give the contents of the file whose name ends in -cert.pub',
    );
  }
  let certificate: Certificate;
  try {
    certificate = parse(blob);
  } catch {
    throw damaged();
  }
  if (!certificate.forUser) throw new KeyProblem('is a host certificate. Sign the key without ssh-keygen -h');
  if (keyBlob) checkCertifies(certificate, keyBlob);
  return certificate;
}

/** Throws a KeyProblem if the certificate is not for this key. */
export function checkCertifies(certificate: Certificate, keyBlob: Buffer): void {
  if (!certificate.keyBlob.equals(keyBlob)) {
    throw new KeyProblem(
      `is for another key: ${fingerprintOf(certificate.keyBlob)}, and the private key is ${fingerprintOf(keyBlob)}`,
    );
  }
}

/** Reads the line of a .pub or -cert.pub file. Throws nothing but a KeyProblem. */
export function readIdentity(input: string | Buffer): Identity {
  const [type = '', base64 = ''] = pastedText(input).trim().split(/\s+/);
  const blob = decodePublicKey(type, base64);
  if (blob) return { blob, keyBlob: blob };
  try {
    return parse(Buffer.from(base64, 'base64'));
  } catch {
    throw new KeyProblem(
      'is not the whole line of a public key or certificate, such as "ssh-ed25519 AAAA..."',
    );
  }
}

function formatTime(ms: number): string {
  const date = new Date(ms);
  return Number.isNaN(date.getTime()) ? 'the end of time' : date.toISOString().replace('.000', '');
}

/** Names a key or certificate for an error, with what might make a host refuse it at this moment. */
export function describeKey(blob: Buffer): string {
  const type = clip(new Reader(blob).text(), 60);
  let certificate: Certificate;
  try {
    certificate = parse(blob);
  } catch {
    return `${type} key ${fingerprintOf(blob)}`;
  }
  const { keyBlob, principals, validFromMs, validUntilMs } = certificate;
  const words = [`${type.replace(SUFFIX, '')} certificate ${fingerprintOf(keyBlob)}`];
  if (principals.length > 0) words.push(`for ${clip(principals.join(','), 80)}`);
  if (Date.now() >= validUntilMs) words.push(`(expired at ${formatTime(validUntilMs)})`);
  else if (Date.now() < validFromMs) words.push(`(not valid until ${formatTime(validFromMs)})`);
  return words.join(' ');
}
