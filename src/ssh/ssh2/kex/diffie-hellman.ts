// Diffie-Hellman modulo a prime (RFC 4253, section 8), at about 10 ms a step for the largest prime.
//
// Node's usual ways take far longer at 8,192 bits. `createDiffieHellman` tests the prime, for over 40 s.
// `generateKeyPair` draws an exponent as long as the prime. And for a well-known group, `computeSecret` (Node 22
// and 24) or `diffieHellman` (Node 20) tests the order of the peer's value, for 130 ms. OpenSSH does none of these.
import { createPrivateKey, createPublicKey, getDiffieHellman, randomBytes } from 'node:crypto';
import { toBigInt, toMpint } from '../../../core/encoding.js';
import {
  BIT_STRING,
  bodyOf,
  fieldsOf,
  INTEGER,
  OCTET_STRING,
  readDer,
  SEQUENCE,
} from '../../../trust/keys/der.js';

/** What ssh2 asks for in a group exchange (RFC 8270). */
const MIN_PRIME_BITS = 2048;
const MAX_PRIME_BITS = 8192;
/** Twice the strength of the strongest cipher, since the best attack on an exponent takes its square root. */
const EXPONENT_BYTES = 64;
/** OpenSSH's rule. With a generator of 2, a value with fewer bits set can give its exponent away. */
const MIN_BITS_SET = 4;

/** The object identifier of PKCS #3's keys, 1.2.840.113549.1.3.1. */
const DH_KEY_AGREEMENT = Buffer.from('06092a864886f70d010301', 'hex');

export interface Group {
  prime: bigint;
  generator: bigint;
}

const fixedGroups = new Map<string, Group>();

/** A group of RFC 2409 or RFC 3526, by Node's name for it. */
export function fixedGroup(name: string): Group {
  let group = fixedGroups.get(name);
  if (!group) {
    const known = getDiffieHellman(name);
    group = { prime: toBigInt(known.getPrime()), generator: toBigInt(known.getGenerator()) };
    fixedGroups.set(name, group);
  }
  return group;
}

/**
 * The group that a host chose in a group exchange (RFC 4419). Throws if it is unfit. Like OpenSSH, this takes the
 * host's word that the prime is one: the host signs its choice, and learns the secret in any case.
 */
export function offeredGroup(primeBytes: Buffer, generatorBytes: Buffer): Group {
  const prime = fromMpint('prime', primeBytes);
  const generator = fromMpint('generator', generatorBytes);
  const bits = prime.toString(2).length;
  if (bits < MIN_PRIME_BITS || bits > MAX_PRIME_BITS) {
    throw new Error(
      `the host's Diffie-Hellman prime has ${bits} bits, and we asked for ${MIN_PRIME_BITS} to ${MAX_PRIME_BITS}. ` +
        'Mend its moduli file, or leave group exchange out of algorithms.kex',
    );
  }
  if (prime % 2n === 0n) throw new Error("the host's Diffie-Hellman prime is even");
  if (!inRange(generator, prime)) throw new Error("the host's Diffie-Hellman generator is out of range");
  return { prime, generator };
}

/** Our half of one exchange. Its methods are those that ssh2 calls on Node's class, and all bytes are mpints. */
export class DiffieHellman {
  readonly publicValue: Buffer;
  readonly #group: Group;
  readonly #exponent = randomExponent();

  constructor(group: Group) {
    this.#group = group;
    const value = power(group.generator, this.#exponent, group.prime);
    if (!isSafe(value, group.prime)) throw new Error("the host's Diffie-Hellman group gives unsafe values");
    this.publicValue = toMpint(value);
  }

  getPrime(): Buffer {
    return toMpint(this.#group.prime);
  }

  getGenerator(): Buffer {
    return toMpint(this.#group.generator);
  }

  computeSecret(hostBytes: Buffer): Buffer {
    const { prime } = this.#group;
    const hostValue = fromMpint('value', hostBytes);
    const secret = isSafe(hostValue, prime) ? power(hostValue, this.#exponent, prime) : 0n;
    if (!inRange(secret, prime)) throw new Error("the host's Diffie-Hellman value is unsafe");
    return toMpint(secret);
  }
}

/** The powers of 0, 1 and `prime - 1` are no secret. */
function inRange(value: bigint, prime: bigint): boolean {
  return value > 1n && value < prime - 1n;
}

function isSafe(value: bigint, prime: bigint): boolean {
  return inRange(value, prime) && value.toString(2).replaceAll('0', '').length >= MIN_BITS_SET;
}

/** A fixed byte leads, so that every exponent is a positive number of the same length. */
function randomExponent(): Buffer {
  return Buffer.concat([Buffer.of(0x40), randomBytes(EXPONENT_BYTES)]);
}

/**
 * Has OpenSSL raise `base` to a secret exponent, in constant time. The result is the public half of a private key
 * whose generator is `base`, and OpenSSL works that out when it reads such a key.
 */
function power(base: bigint, exponent: Buffer, prime: bigint): bigint {
  const integer = (value: bigint): Buffer => der(INTEGER, toMpint(value));
  const algorithm = der(SEQUENCE, DH_KEY_AGREEMENT, der(SEQUENCE, integer(prime), integer(base)));
  const key = der(SEQUENCE, integer(0n), algorithm, der(OCTET_STRING, der(INTEGER, exponent)));
  const privateKey = createPrivateKey({ key, format: 'der', type: 'pkcs8' });
  const publicKey = createPublicKey(privateKey).export({ format: 'der', type: 'spki' });

  // A sequence of the algorithm and a bit string, which holds one byte of its own and then the integer.
  const [, bitString] = fieldsOf(readDer(publicKey));
  return toBigInt(readDer(bodyOf(bitString, BIT_STRING).subarray(1)).body);
}

function der(tag: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const size = body.length;
  const length = size < 0x80 ? [size] : size < 0x100 ? [0x81, size] : [0x82, size >> 8, size & 0xff];
  return Buffer.concat([Buffer.of(tag, ...length), body]);
}

function fromMpint(what: string, bytes: Buffer): bigint {
  if ((bytes[0] ?? 0) >= 0x80) throw new Error(`the host's Diffie-Hellman ${what} is negative`);
  return toBigInt(bytes);
}
