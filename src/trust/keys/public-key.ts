import { createHash } from 'node:crypto';
import { encode, Reader, toBigInt, toMpint } from '../../core/encoding.js';
import type { HostKey } from '../host-keys/policy.js';

export function fingerprintOf(blob: Buffer): string {
  return `SHA256:${createHash('sha256').update(blob).digest('base64').replace(/=+$/, '')}`;
}

/**
 * Keys are compared byte for byte, and zeros in front of its numbers give one RSA key many forms. This is the one
 * that ssh writes. Anything but a whole RSA key comes back as it is.
 */
export function canonicalKey(blob: Buffer): Buffer {
  const reader = new Reader(blob);
  try {
    if (reader.text() !== 'ssh-rsa') return blob;
    const numbers = [reader.bytes(), reader.bytes()];
    const isShortest = ([first = 0, second = 0]: Buffer): boolean =>
      first === 0 ? second >= 0x80 : first < 0x80;
    if (reader.remaining > 0 || numbers.every(isShortest)) return blob;
    return encode('ssh-rsa', ...numbers.map((bytes) => toMpint(toBigInt(bytes))));
  } catch {
    return blob;
  }
}

export function hostKeyOf(sent: Buffer): HostKey {
  const blob = canonicalKey(sent);
  return { type: new Reader(blob).text(), blob, fingerprint: fingerprintOf(blob) };
}

/** How many fields follow the type in each kind of public key. The order is ssh's, from best to worst. */
export const KEY_FIELDS: ReadonlyMap<string, number> = new Map([
  ['ssh-ed25519', 1],
  ['ecdsa-sha2-nistp256', 2],
  ['ecdsa-sha2-nistp384', 2],
  ['ecdsa-sha2-nistp521', 2],
  ['sk-ssh-ed25519@openssh.com', 2],
  ['sk-ecdsa-sha2-nistp256@openssh.com', 3],
  ['ssh-rsa', 2],
  ['ssh-dss', 4],
]);

/** For a type that is not among those. */
export const MAX_KEY_FIELDS = 16;
/** RFC 4251, section 6. */
const NAME = /^[!-~]{1,64}$/;

/** OpenSSH's bounds. */
export const MIN_RSA_BITS = 1024;
export const MAX_RSA_BITS = 16384;

/** The size of an RSA key, and nothing for another type. Throws a RangeError if the key is cut short. */
export function rsaBitsOf(blob: Buffer): number | undefined {
  const reader = new Reader(blob);
  if (reader.text() !== 'ssh-rsa') return undefined;
  reader.bytes(); // exponent
  return toBigInt(reader.bytes()).toString(2).length;
}

/** The type of key that signs with this algorithm. */
export function keyTypeOf(algorithm: string): string {
  return /^rsa-sha2-(?:256|512)$/.test(algorithm) ? 'ssh-rsa' : algorithm;
}

export function bestFirst(types: Iterable<string>): string[] {
  const present = new Set(types);
  return [...KEY_FIELDS.keys()].filter((type) => present.has(type));
}

/**
 * The canonical key in the two fields of a public key's line, unless they are not one whole key of that type. A newer
 * ssh writes types that we do not know. Such a key is whole if it is its type and then nothing but whole fields.
 */
export function decodePublicKey(type: string, base64: string): Buffer | undefined {
  const blob = Buffer.from(base64, 'base64');
  if (!NAME.test(type) || type.includes('-cert-') || blob.toString('base64') !== base64) return undefined;
  const reader = new Reader(blob);
  const fields: Buffer[] = [];
  try {
    if (reader.text() !== type) return undefined;
    do fields.push(reader.bytes());
    while (reader.remaining > 0 && fields.length < (KEY_FIELDS.get(type) ?? MAX_KEY_FIELDS));
  } catch {
    return undefined;
  }
  if (reader.remaining > 0 || fields.length < (KEY_FIELDS.get(type) ?? 1)) return undefined;
  return type === 'ssh-ed25519' && fields[0]?.length !== 32 ? undefined : canonicalKey(blob);
}
