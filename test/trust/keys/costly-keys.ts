// Keys that ask for more work than any tool would write. Making them costs none of that work.
import { createPrivateKey, getDiffieHellman } from 'node:crypto';
import { encode } from '../../../dist/core/encoding.js';

export function der(tag: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const length = bytesOf(BigInt(body.length));
  const header = body.length < 0x80 ? length : Buffer.concat([Buffer.of(0x80 + length.length), length]);
  return Buffer.concat([Buffer.of(tag), header, body]);
}

function bytesOf(value: bigint): Buffer {
  const hex = value.toString(16);
  return Buffer.from(hex.length % 2 ? `0${hex}` : hex, 'hex');
}

export const sequence = (...parts: Buffer[]): Buffer => der(0x30, ...parts);
export const octets = (length: number): Buffer => der(0x04, Buffer.alloc(length, 7));
export const id = (hex: string): Buffer => der(0x06, Buffer.from(hex, 'hex'));

export function integer(value: number | bigint): Buffer {
  const bytes = bytesOf(BigInt(value));
  return der(0x02, bytes.readUInt8() & 0x80 ? Buffer.of(0) : Buffer.alloc(0), bytes);
}

export function pem(kind: string, bytes: Buffer): string {
  return `-----BEGIN ${kind} PRIVATE KEY-----\n${bytes.toString('base64')}\n-----END ${kind} PRIVATE KEY-----\n`;
}

// No passphrase opens these, which takes all of the work to find out.
function pbes2(kdf: Buffer): Buffer {
  const aes256 = sequence(id('60864801650304012a'), octets(16));
  return sequence(sequence(id('2a864886f70d01050d'), sequence(kdf, aes256)), octets(64));
}

export function pbkdf2Key(iterations: number | bigint, saltBytes = 8, keyBytes = 32): Buffer {
  const parameters = sequence(octets(saltBytes), integer(iterations), integer(keyBytes));
  return pbes2(sequence(id('2a864886f70d01050c'), parameters));
}

export function scryptKey(N: number, r: number, p: number): Buffer {
  return pbes2(sequence(id('2b06010401da47040b'), sequence(octets(8), ...[N, r, p].map(integer))));
}

/** `scheme` is PKCS#12's 3DES unless given. */
export function pbeKey(iterations: number, scheme = '2a864886f70d010c0103'): Buffer {
  return sequence(sequence(id(scheme), sequence(octets(8), integer(iterations))), octets(64));
}

export function bcryptKey(rounds: number, saltBytes = 16): string {
  const kdf = encode(Buffer.alloc(saltBytes), rounds);
  const body = encode(
    'aes256-ctr',
    'bcrypt',
    kdf,
    1,
    encode('ssh-ed25519', Buffer.alloc(32)),
    Buffer.alloc(144),
  );
  return pem('OPENSSH', Buffer.concat([Buffer.from('openssh-key-v1\0'), body]));
}

function inverse(value: bigint, modulus: bigint): bigint {
  let [rest, nextRest, factor, nextFactor] = [modulus, value % modulus, 0n, 1n];
  while (nextRest > 0n) {
    const times = rest / nextRest;
    [rest, nextRest, factor, nextFactor] = [
      nextRest,
      rest % nextRest,
      nextFactor,
      factor - times * nextFactor,
    ];
  }
  return (factor + modulus) % modulus;
}

/** A sound key of 16,383 bits. Finding primes that large takes minutes, so they come from a Diffie-Hellman group. */
export function largestRsaKey(e = 65537n): string {
  const p = BigInt(`0x${getDiffieHellman('modp18').getPrime('hex')}`);
  const q = (p - 1n) / 2n;
  const d = inverse(e, (p - 1n) * (q - 1n));
  const key = sequence(...[0, p * q, e, d, p, q, d % (p - 1n), d % (q - 1n), inverse(q, p)].map(integer));
  return createPrivateKey({ key, format: 'der', type: 'pkcs1' })
    .export({ format: 'pem', type: 'pkcs1' })
    .toString();
}
