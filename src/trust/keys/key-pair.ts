// The mathematics of the three key types: from their numbers to a checked key, and from a key to a signature.
import { createECDH, createPrivateKey, sign, type JsonWebKey, type KeyObject } from 'node:crypto';
import { encode } from '../../core/encoding.js';
import { damaged, KeyProblem, unsupportedType } from './key-problem.js';
import type { RsaAlgorithm } from '../credentials/logins.js';

export interface KeyPair {
  readonly type: string;
  readonly publicBlob: Buffer;
  /** The whole signature blob. The private half lives in this closure, where `inspect` cannot see it. */
  sign(data: Buffer, rsaAlgorithm: RsaAlgorithm): Buffer;
}

export const CURVES = [
  { ssh: 'nistp256', jwk: 'P-256', openssl: 'prime256v1', hash: 'sha256', bytes: 32 },
  { ssh: 'nistp384', jwk: 'P-384', openssl: 'secp384r1', hash: 'sha384', bytes: 48 },
  { ssh: 'nistp521', jwk: 'P-521', openssl: 'secp521r1', hash: 'sha512', bytes: 66 },
] as const;
type Curve = (typeof CURVES)[number];

const RSA_HASHES = { 'rsa-sha2-512': 'sha512', 'rsa-sha2-256': 'sha256', 'ssh-rsa': 'sha1' } as const;
/** OpenSSH's bounds. */
const MIN_RSA_BITS = 1024;
const MAX_RSA_BITS = 16384;

export function curveOf(type: string): Curve | undefined {
  return CURVES.find((curve) => type === `ecdsa-sha2-${curve.ssh}`);
}

function toNumber(bytes: Buffer): bigint {
  return BigInt(`0x0${bytes.toString('hex')}`);
}

function toBytes(value: bigint, length = 0): Buffer {
  const hex = value.toString(16).padStart(length * 2, '0');
  return Buffer.from(hex.length % 2 ? `0${hex}` : hex, 'hex');
}

/** SSH's integers are signed, so one whose top bit is set gets a zero in front. */
function mpint(value: bigint): Buffer {
  const bytes = toBytes(value);
  return bytes.readUInt8() & 0x80 ? Buffer.concat([Buffer.of(0), bytes]) : bytes;
}

function importJwk(names: JsonWebKey, numbers: Record<string, Buffer>): KeyObject {
  const fields = Object.entries(numbers).map(([name, bytes]) => [name, bytes.toString('base64url')] as const);
  return createPrivateKey({ format: 'jwk', key: { ...names, ...Object.fromEntries(fields) } });
}

export function ed25519Pair(seed: Buffer, point: Buffer): KeyPair {
  const type = 'ssh-ed25519';
  const key = importJwk({ kty: 'OKP', crv: 'Ed25519' }, { d: seed, x: point });
  if (key.export({ format: 'jwk' }).x !== point.toString('base64url')) throw damaged();
  return { type, publicBlob: encode(type, point), sign: (data) => encode(type, sign(null, data, key)) };
}

export function ecdsaPair(curve: Curve, scalar: Buffer, point: Buffer): KeyPair {
  const type = `ecdsa-sha2-${curve.ssh}`;
  const d = toBytes(toNumber(scalar), curve.bytes);
  const derived = createECDH(curve.openssl);
  derived.setPrivateKey(d);
  if (!derived.getPublicKey().equals(point)) throw damaged();
  const [x, y] = [point.subarray(1, 1 + curve.bytes), point.subarray(1 + curve.bytes)];
  const key = importJwk({ kty: 'EC', crv: curve.jwk }, { d, x, y });
  return {
    type,
    publicBlob: encode(type, curve.ssh, point),
    sign(data) {
      const both = sign(curve.hash, data, { key, dsaEncoding: 'ieee-p1363' });
      const [r, s] = [both.subarray(0, curve.bytes), both.subarray(curve.bytes)];
      return encode(type, encode(mpint(toNumber(r)), mpint(toNumber(s))));
    },
  };
}

export function rsaPair(parts: Record<'n' | 'e' | 'd' | 'p' | 'q' | 'qi', Buffer>): KeyPair {
  const [n, e, d] = [toNumber(parts.n), toNumber(parts.e), toNumber(parts.d)];
  const [p, q, qi] = [toNumber(parts.p), toNumber(parts.q), toNumber(parts.qi)];
  if (p < 3n || q < 3n || p * q !== n) throw damaged();
  const [dp, dq] = [d % (p - 1n), d % (q - 1n)];
  if ((e * dp) % (p - 1n) !== 1n || (e * dq) % (q - 1n) !== 1n || (q * qi) % p !== 1n) throw damaged();
  const bits = n.toString(2).length;
  if (bits < MIN_RSA_BITS || bits > MAX_RSA_BITS) {
    throw new KeyProblem(`is an RSA key of ${bits} bits, and SSH takes ${MIN_RSA_BITS} to ${MAX_RSA_BITS}`);
  }
  const numbers = Object.entries({ n, e, d, p, q, dp, dq, qi });
  const key = importJwk(
    { kty: 'RSA' },
    Object.fromEntries(numbers.map(([name, value]) => [name, toBytes(value)])),
  );
  return {
    type: 'ssh-rsa',
    publicBlob: encode('ssh-rsa', mpint(e), mpint(n)),
    sign: (data, algorithm) => encode(algorithm, sign(RSA_HASHES[algorithm], data, key)),
  };
}

/** OpenSSL takes a key whose halves do not match, so what it has read is checked like the rest. */
export function pairOf(key: KeyObject): KeyPair {
  const type = key.asymmetricKeyType ?? '';
  const curveName = key.asymmetricKeyDetails?.namedCurve;
  const curve = CURVES.find((each) => each.openssl === curveName);
  if (!curve && type !== 'rsa' && type !== 'ed25519') throw unsupportedType(curveName ?? type);
  const jwk = key.export({ format: 'jwk' });
  const part = (name: string): Buffer => Buffer.from(jwk[name] as string, 'base64url');
  if (curve) return ecdsaPair(curve, part('d'), Buffer.concat([Buffer.of(4), part('x'), part('y')]));
  if (type === 'ed25519') return ed25519Pair(part('d'), part('x'));
  return rsaPair({ n: part('n'), e: part('e'), d: part('d'), p: part('p'), q: part('q'), qi: part('qi') });
}

export function checkKeyType(type: string): void {
  if (type !== 'ssh-ed25519' && type !== 'ssh-rsa' && !curveOf(type)) throw unsupportedType(type);
}
