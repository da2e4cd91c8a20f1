// OpenSSH's certificates, of users and of hosts: PROTOCOL.certkeys in its sources.
import { messageOf } from '../../core/errors.js';
import { clip } from '../../core/text.js';
import { encode, Reader } from '../../core/encoding.js';
import { damaged, KeyProblem, orUndefined } from './key-problem.js';
import { decodeBase64, pastedText, refusePath, squeeze } from './pasted-text.js';
import { decodePublicKey, fingerprintOf, KEY_FIELDS, keyTypeOf, MAX_KEY_FIELDS } from './public-key.js';

const SUFFIX = '-cert-v01@openssh.com';
const USER_CERTIFICATE = 1;
const HOST_CERTIFICATE = 2;
/** OpenSSH's limit. */
const MAX_PRINCIPALS = 256;

/** A public key, or a certificate. */
export interface Identity {
  blob: Buffer;
  /** The bare key: for a certificate, the one that it vouches for. */
  keyBlob: Buffer;
}

export interface Certificate extends Identity {
  type: string;
  serial: bigint;
  /** Whom it is for: a user, a host, or something that OpenSSH does not know. */
  holder: 'user' | 'host' | 'other';
  keyId: Buffer;
  principals: string[];
  validFromMs: number;
  validUntilMs: number;
  /** Both hold pairs of a name and a value. */
  criticalOptions: Buffer;
  extensions: Buffer;
  /** The key that is said to have signed it. Nothing here checks that. */
  authority: Buffer;
  /** All that comes before the signature. */
  signed: Buffer;
  signature: Buffer;
}

export function isCertificateType(name: string): boolean {
  return name.endsWith(SUFFIX);
}

/** The name of a type of key, or of an algorithm, when the key comes in a certificate. */
export function certificateType(name: string): string {
  return name.replace('@openssh.com', '') + SUFFIX;
}

export function withoutCertificate(name: string): string {
  const isStandard = KEY_FIELDS.has(keyTypeOf(name.replace(SUFFIX, '')));
  return name.replace(SUFFIX, isStandard ? '' : '@openssh.com');
}

function stringsIn(list: Buffer): string[] {
  const reader = new Reader(list);
  const strings: string[] = [];
  while (reader.remaining > 0) strings.push(reader.text());
  return strings;
}

/** Throws a RangeError unless the options are whole pairs. */
export function optionNames(options: Buffer): string[] {
  const strings = stringsIn(options);
  if (strings.length % 2 !== 0) throw new RangeError('an option lacks its value');
  return strings.filter((_, index) => index % 2 === 0);
}

/** Throws a RangeError if `blob` does not start with a whole certificate. */
function parse(blob: Buffer): Certificate {
  const type = new Reader(blob).text();
  if (!isCertificateType(type)) throw new RangeError('not a certificate');
  const known = KEY_FIELDS.get(withoutCertificate(type));
  if (known) return parseWith(blob, known);
  // Nothing marks the end of a key of an unknown type, but the rest fits only in the right place.
  for (let fields = 1; fields <= MAX_KEY_FIELDS; fields++) {
    const certificate = orUndefined(() => parseWith(blob, fields));
    if (certificate?.blob.length === blob.length) return certificate;
  }
  throw new RangeError('not a certificate');
}

/** `fields` is how many its key has. */
function parseWith(blob: Buffer, fields: number): Certificate {
  const reader = new Reader(blob);
  const type = reader.text();
  const keyType = withoutCertificate(type);
  const readSoFar = (): Buffer => blob.subarray(0, blob.length - reader.remaining);

  reader.bytes(); // nonce
  const keyBlob = encode(keyType, ...Array.from({ length: fields }, () => reader.bytes()));
  const serial = reader.uint64();
  const kind = reader.uint32();
  const keyId = reader.bytes();
  const principals = stringsIn(reader.bytes());
  const validFromMs = Number(reader.uint64()) * 1000;
  const validUntilMs = Number(reader.uint64()) * 1000;
  const criticalOptions = reader.bytes();
  const extensions = reader.bytes();
  reader.bytes(); // reserved
  const authority = reader.bytes();
  const signed = readSoFar();
  const signature = reader.bytes();
  return {
    type,
    // A comment may have run into the base64.
    blob: readSoFar(),
    keyBlob,
    serial,
    holder: kind === USER_CERTIFICATE ? 'user' : kind === HOST_CERTIFICATE ? 'host' : 'other',
    keyId,
    principals,
    validFromMs,
    validUntilMs,
    criticalOptions,
    extensions,
    authority,
    signed,
    signature,
  };
}

/** Reads what a host shows as its certificate. Throws a RangeError if it is malformed, and judges nothing else. */
export function readHostCertificate(blob: Buffer): Certificate {
  try {
    const certificate = parse(blob);
    if (certificate.blob.length < blob.length) throw new RangeError('bytes follow its signature');
    if (certificate.principals.length > MAX_PRINCIPALS) {
      throw new RangeError(`it has over ${MAX_PRINCIPALS} principals`);
    }
    [certificate.criticalOptions, certificate.extensions].forEach(optionNames);
    return certificate;
  } catch (cause) {
    throw new RangeError(`its host certificate is malformed: ${messageOf(cause)}`, { cause });
  }
}

/** The canonical bare key in the two fields of a line that holds a whole key or certificate. */
export function decodeBareKey(type: string, base64: string): Buffer | undefined {
  if (!isCertificateType(type)) return decodePublicKey(keyTypeOf(type), base64);
  const keyBlob = orUndefined(() => parse(Buffer.from(base64, 'base64')).keyBlob);
  return keyBlob && decodePublicKey(keyTypeOf(withoutCertificate(type)), keyBlob.toString('base64'));
}

/** The key that a certificate vouches for, or a bare key itself. Throws a RangeError if it is malformed. */
export function bareKeyOf(blob: Buffer): Buffer {
  return isCertificateType(new Reader(blob).text()) ? parse(blob).keyBlob : blob;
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
    refusePath(input);
    throw new KeyProblem(
      'is not an OpenSSH certificate. Give the contents of the file whose name ends in -cert.pub',
    );
  }
  const certificate = orUndefined(() => parse(blob));
  if (!certificate) throw damaged();
  if (certificate.holder !== 'user')
    throw new KeyProblem('is a host certificate. Sign the key without ssh-keygen -h');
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
  // An agent knows a key by the very bytes that it was given.
  const blob = Buffer.from(base64, 'base64');
  if (decodePublicKey(type, base64)) return { blob, keyBlob: blob };
  const certificate = orUndefined(() => parse(blob));
  if (certificate) return certificate;
  throw new KeyProblem('is not the whole line of a public key or certificate, such as "ssh-ed25519 AAAA..."');
}

export function formatTime(ms: number): string {
  const date = new Date(ms);
  return Number.isNaN(date.getTime()) ? 'the end of time' : date.toISOString().replace('.000', '');
}

/** Names a key or certificate for an error, with what might make a host refuse it at this moment. */
export function describeKey(blob: Buffer): string {
  const type = clip(new Reader(blob).text(), 60);
  const certificate = orUndefined(() => parse(blob));
  if (!certificate) return `${type} key ${fingerprintOf(blob)}`;
  const { keyBlob, principals, validFromMs, validUntilMs } = certificate;
  const words = [`${type.replace(SUFFIX, '')} certificate ${fingerprintOf(keyBlob)}`];
  if (principals.length > 0) words.push(`for ${clip(principals.join(','), 80)}`);
  if (Date.now() >= validUntilMs) words.push(`(expired at ${formatTime(validUntilMs)})`);
  else if (Date.now() < validFromMs) words.push(`(not valid until ${formatTime(validFromMs)})`);
  return words.join(' ');
}
