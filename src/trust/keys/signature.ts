// Checks an SSH signature (RFC 4253, 5656, 8332 and 8709, and OpenSSH's PROTOCOL.u2f for hardware keys).
import { createHash, createPublicKey, verify } from 'node:crypto';
import { Reader, toBigInt } from '../../core/encoding.js';
import { CURVES, curveOf, jwkOf, RSA_HASHES } from './key-pair.js';
import { orUndefined } from './key-problem.js';
import { keyTypeOf, MAX_RSA_BITS } from './public-key.js';

const HARDWARE_TYPES = ['sk-ssh-ed25519@openssh.com', 'sk-ecdsa-sha2-nistp256@openssh.com'];
/** A hardware key's flags and counter. */
const HARDWARE_TRAILER_BYTES = 5;

/** All that `verifies` can check. */
export const SIGNATURE_ALGORITHMS: readonly string[] = [
  'ssh-ed25519',
  ...CURVES.map((curve) => `ecdsa-sha2-${curve.ssh}`),
  ...HARDWARE_TYPES,
  ...Object.keys(RSA_HASHES),
];

type Verifier = (data: Buffer, signature: Buffer) => boolean;

function expect(condition: boolean): asserts condition {
  if (!condition) throw new RangeError('a field of a key or signature is malformed');
}

/** A positive mpint, without its sign's byte. */
function magnitude(mpint: Buffer): Buffer {
  expect((mpint[0] ?? 0) < 0x80);
  return mpint[0] === 0 ? mpint.subarray(1) : mpint;
}

function padded(bytes: Buffer, length: number): Buffer {
  expect(bytes.length <= length);
  return Buffer.concat([Buffer.alloc(length - bytes.length), bytes]);
}

function ed25519(fields: Reader): Verifier {
  const key = createPublicKey(jwkOf({ kty: 'OKP', crv: 'Ed25519' }, { x: fields.bytes() }));
  return (data, signature) => verify(null, data, key, signature);
}

function ecdsa(fields: Reader, curve: (typeof CURVES)[number]): Verifier {
  const [name, point] = [fields.text(), fields.bytes()];
  expect(name === curve.ssh && point[0] === 4 && point.length === 1 + 2 * curve.bytes);
  const [x, y] = [point.subarray(1, 1 + curve.bytes), point.subarray(1 + curve.bytes)];
  const key = createPublicKey(jwkOf({ kty: 'EC', crv: curve.jwk }, { x, y }));
  return (data, signature) => {
    const reader = new Reader(signature);
    const both = [reader.bytes(), reader.bytes()].map((each) => padded(magnitude(each), curve.bytes));
    expect(reader.remaining === 0);
    return verify(curve.hash, data, { key, dsaEncoding: 'ieee-p1363' }, Buffer.concat(both));
  };
}

function rsa(fields: Reader, hash: string): Verifier {
  const [e, n] = [magnitude(fields.bytes()), magnitude(fields.bytes())];
  // Under an exponent of 1, anyone can sign.
  expect(n.length <= MAX_RSA_BITS / 8 && e.length <= n.length && toBigInt(e) > 1n);
  const key = createPublicKey(jwkOf({ kty: 'RSA' }, { e, n }));
  // Some signers drop the zeros in front, and OpenSSH puts them back.
  return (data, signature) => verify(hash, data, key, padded(signature, n.length));
}

function verifierOf(fields: Reader, algorithm: string): Verifier {
  const plain = algorithm.replace(/^sk-(.*)@openssh\.com$/, '$1');
  const curve = curveOf(plain);
  if (curve) return ecdsa(fields, curve);
  return plain === 'ssh-ed25519'
    ? ed25519(fields)
    : rsa(fields, RSA_HASHES[plain as keyof typeof RSA_HASHES]);
}

function sha256(data: Buffer): Buffer {
  return createHash('sha256').update(data).digest();
}

/** The name at the start of a key or a signature. It is empty if that is cut short. */
export function nameIn(blob: Buffer): string {
  return orUndefined(() => new Reader(blob).text()) ?? '';
}

/** Whether this key made this signature of `data`. Whatever is malformed, or has bytes to spare, gives false. */
export function verifies(keyBlob: Buffer, signatureBlob: Buffer, data: Buffer): boolean {
  const [key, signature] = [new Reader(keyBlob), new Reader(signatureBlob)];
  try {
    const algorithm = signature.text();
    expect(SIGNATURE_ALGORITHMS.includes(algorithm) && key.text() === keyTypeOf(algorithm));
    const verifier = verifierOf(key, algorithm);
    const value = signature.bytes();
    // A hardware key signs the name of its application too, and its own state.
    const signed = HARDWARE_TYPES.includes(algorithm)
      ? Buffer.concat([sha256(key.bytes()), signature.take(HARDWARE_TRAILER_BYTES), sha256(data)])
      : data;
    return key.remaining === 0 && signature.remaining === 0 && verifier(signed, value);
  } catch {
    return false;
  }
}
