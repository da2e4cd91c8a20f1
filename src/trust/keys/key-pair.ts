// The mathematics of the three key types: from their numbers to a checked key, and from a key to a signature.
import {
  createECDH,
  createPrivateKey,
  sign,
  type JsonWebKey,
  type JsonWebKeyInput,
  type KeyObject,
} from 'node:crypto';
import { encode, toBigInt, toMpint } from '../../core/encoding.js';
import { damaged, type KeyProblem, SizeProblem, unsupportedType } from './key-problem.js';
import { MAX_RSA_BITS, MIN_RSA_BITS } from './public-key.js';
import type { RsaAlgorithm } from '../credentials/logins.js';
import { runOnKeyThread } from './work/key-thread.js';
import { TurnBudget } from './work/turn-budget.js';

export interface KeyPair {
  readonly type: string;
  readonly publicBlob: Buffer;
  /** Only OpenSSH's format gives one. */
  readonly comment?: string;
  /** The whole signature blob. The private half lives in this closure, where `inspect` cannot see it. */
  sign(data: Buffer, rsaAlgorithm: RsaAlgorithm, signal: AbortSignal): Promise<Buffer>;
}

export const CURVES = [
  { ssh: 'nistp256', jwk: 'P-256', openssl: 'prime256v1', hash: 'sha256', bytes: 32 },
  { ssh: 'nistp384', jwk: 'P-384', openssl: 'secp384r1', hash: 'sha384', bytes: 48 },
  { ssh: 'nistp521', jwk: 'P-521', openssl: 'secp521r1', hash: 'sha512', bytes: 66 },
] as const;
type Curve = (typeof CURVES)[number];

export const RSA_HASHES = { 'rsa-sha2-512': 'sha512', 'rsa-sha2-256': 'sha256', 'ssh-rsa': 'sha1' } as const;
/** OpenSSL verifies no signature under a longer exponent, once the modulus has over 3,072 bits. */
const MAX_EXPONENT_BITS = 64;
/** With primes up to this size, as in a key of 4,096 bits, a signature takes under 10 ms. */
const QUICK_PRIME_BITS = 2112;

/** When a fleet reconnects, hundreds of logins want a signature in the same instant. */
const signatures = new TurnBudget();

export function curveOf(type: string): Curve | undefined {
  return CURVES.find((curve) => type === `ecdsa-sha2-${curve.ssh}`);
}

function bitsOf(value: bigint): number {
  return value.toString(2).length;
}

function toBytes(value: bigint, length = 0): Buffer {
  const hex = value.toString(16).padStart(length * 2, '0');
  return Buffer.from(hex.length % 2 ? `0${hex}` : hex, 'hex');
}

export function jwkOf(names: JsonWebKey, numbers: Record<string, Buffer>): JsonWebKeyInput {
  const fields = Object.entries(numbers).map(([name, bytes]) => [name, bytes.toString('base64url')] as const);
  return { format: 'jwk', key: { ...names, ...Object.fromEntries(fields) } };
}

export function ed25519Pair(seed: Buffer, point: Buffer): KeyPair {
  const type = 'ssh-ed25519';
  const key = createPrivateKey(jwkOf({ kty: 'OKP', crv: 'Ed25519' }, { d: seed, x: point }));
  if (key.export({ format: 'jwk' }).x !== point.toString('base64url')) throw damaged();
  return {
    type,
    publicBlob: encode(type, point),
    sign: async (data, _, signal) => encode(type, await signatures.run(() => sign(null, data, key), signal)),
  };
}

export function ecdsaPair(curve: Curve, scalar: Buffer, point: Buffer): KeyPair {
  const type = `ecdsa-sha2-${curve.ssh}`;
  const d = toBytes(toBigInt(scalar), curve.bytes);
  if (d.length > curve.bytes) throw damaged();
  const derived = createECDH(curve.openssl);
  derived.setPrivateKey(d);
  if (!derived.getPublicKey().equals(point)) throw damaged();
  const [x, y] = [point.subarray(1, 1 + curve.bytes), point.subarray(1 + curve.bytes)];
  const key = createPrivateKey(jwkOf({ kty: 'EC', crv: curve.jwk }, { d, x, y }));
  return {
    type,
    publicBlob: encode(type, curve.ssh, point),
    async sign(data, _, signal) {
      const both = await signatures.run(
        () => sign(curve.hash, data, { key, dsaEncoding: 'ieee-p1363' }),
        signal,
      );
      const [r, s] = [both.subarray(0, curve.bytes), both.subarray(curve.bytes)];
      return encode(type, encode(toMpint(toBigInt(r)), toMpint(toBigInt(s))));
    },
  };
}

export function rsaPair(parts: Record<'n' | 'e' | 'd' | 'p' | 'q' | 'qi', Buffer>): KeyPair {
  const [n, e, d] = [toBigInt(parts.n), toBigInt(parts.e), toBigInt(parts.d)];
  const [p, q, qi] = [toBigInt(parts.p), toBigInt(parts.q), toBigInt(parts.qi)];
  const bits = bitsOf(n);
  const wrongSize = (): KeyProblem =>
    new SizeProblem(`is an RSA key of ${bits} bits, and SSH takes ${MIN_RSA_BITS} to ${MAX_RSA_BITS}`);
  // Sizes come first, since arithmetic on huge numbers is slow.
  if (bits > MAX_RSA_BITS) throw wrongSize();
  if ([e, d, p, q, qi].some((number) => bitsOf(number) > MAX_RSA_BITS)) throw damaged();
  if (p < 3n || q < 3n || p * q !== n) throw damaged();
  const [dp, dq] = [d % (p - 1n), d % (q - 1n)];
  if ((e * dp) % (p - 1n) !== 1n || (e * dq) % (q - 1n) !== 1n || (q * qi) % p !== 1n) throw damaged();
  if (bits < MIN_RSA_BITS) throw wrongSize();
  const hasLongExponent = bitsOf(e) > MAX_EXPONENT_BITS;
  if (hasLongExponent && bits > 3072) {
    throw new SizeProblem(
      `is an RSA key whose public exponent has ${bitsOf(e)} bits, and the limit is ${MAX_EXPONENT_BITS}`,
    );
  }
  const primeBits = bitsOf(p > q ? p : q);
  const isSlow = hasLongExponent || primeBits > QUICK_PRIME_BITS;
  const numbers = Object.entries({ n, e, d, p, q, dp, dq, qi }).map(
    ([name, value]) => [name, toBytes(value)] as const,
  );
  const key = createPrivateKey(jwkOf({ kty: 'RSA' }, Object.fromEntries(numbers)));
  return {
    type: 'ssh-rsa',
    publicBlob: encode('ssh-rsa', toMpint(e), toMpint(n)),
    async sign(data, algorithm, signal) {
      const digest = RSA_HASHES[algorithm];
      const signed = isSlow
        ? runOnKeyThread({ kind: 'sign', digest, data, key }, (primeBits / 1024) ** 3, signal)
        : signatures.run(() => sign(digest, data, key), signal);
      return encode(algorithm, await signed);
    },
  };
}

/** OpenSSL takes a key whose halves do not match, so what it has read is checked like the rest. */
export function pairOf(key: KeyObject): KeyPair {
  const type = key.asymmetricKeyType ?? '';
  // This throws for a scalar that is longer than its curve allows. Asked for its details, Node would abort.
  if (type === 'ec') key.export({ format: 'der', type: 'pkcs8' });
  // For the details of an RSA key, Node converts its exponent in quadratic time.
  const curveName = type === 'ec' ? key.asymmetricKeyDetails?.namedCurve : undefined;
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
