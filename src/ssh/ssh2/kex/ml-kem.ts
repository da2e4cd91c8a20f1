// mlkem768x25519-sha256: ML-KEM-768 (FIPS 203) and X25519 side by side, so that the secret holds while either does.
import crypto, { type KeyObject } from 'node:crypto';
import { ml_kem768 } from '@noble/post-quantum/ml-kem.js';

const ENCAPSULATION_KEY_BYTES = 1184;
const CIPHERTEXT_BYTES = 1088;
const SEED_BYTES = 64;
const X25519_BYTES = 32;

interface KemKeys {
  publicKey: Uint8Array;
  decapsulate(ciphertext: Buffer): Uint8Array;
}

/** What Node has from 24.7 on, and Node 20's types lack. */
interface NodeKem {
  generateKeyPairSync(type: 'ml-kem-768'): { publicKey: KeyObject; privateKey: KeyObject };
  decapsulate(key: KeyObject, ciphertext: Buffer): Buffer;
}

/** In both kinds of key, the raw bytes end the DER. */
function rawBytes(publicKey: KeyObject, length: number): Buffer {
  return publicKey.export({ type: 'spki', format: 'der' }).subarray(-length);
}

function nodeKeys(): KemKeys | undefined {
  if (!('decapsulate' in crypto)) return undefined;
  const node = crypto as unknown as NodeKem;
  try {
    const { publicKey, privateKey } = node.generateKeyPairSync('ml-kem-768');
    return {
      publicKey: rawBytes(publicKey, ENCAPSULATION_KEY_BYTES),
      decapsulate: (ciphertext) => node.decapsulate(privateKey, ciphertext),
    };
  } catch {
    // A Node that is linked with an OpenSSL before 3.5 has the function, and not the algorithm.
    return undefined;
  }
}

function nobleKeys(): KemKeys {
  const { publicKey, secretKey } = ml_kem768.keygen(crypto.randomBytes(SEED_BYTES));
  return { publicKey, decapsulate: (ciphertext) => ml_kem768.decapsulate(ciphertext, secretKey) };
}

/** Our half of one exchange. */
export class MlKemX25519 {
  readonly #kem = nodeKeys() ?? nobleKeys();
  readonly #curve = crypto.generateKeyPairSync('x25519');
  readonly publicValue: Buffer = Buffer.concat([
    this.#kem.publicKey,
    rawBytes(this.#curve.publicKey, X25519_BYTES),
  ]);

  /** Unlike the secret of any other exchange, this one is a string of 32 bytes, and no mpint. */
  computeSecret(hostValue: Buffer): Buffer {
    const expected = CIPHERTEXT_BYTES + X25519_BYTES;
    if (hostValue.length !== expected) {
      throw new Error(`the host's ML-KEM reply has ${hostValue.length} bytes, and must have ${expected}`);
    }
    return crypto
      .createHash('sha256')
      .update(this.#kem.decapsulate(hostValue.subarray(0, CIPHERTEXT_BYTES)))
      .update(this.#curveSecret(hostValue.subarray(CIPHERTEXT_BYTES)))
      .digest();
  }

  /** A point of small order gives a secret of all zeros, whatever our key (RFC 7748, section 6.1). */
  #curveSecret(point: Buffer): Buffer {
    const key = { kty: 'OKP', crv: 'X25519', x: point.toString('base64url') };
    let cause: unknown;
    try {
      const publicKey = crypto.createPublicKey({ format: 'jwk', key });
      const secret = crypto.diffieHellman({ privateKey: this.#curve.privateKey, publicKey });
      if (!crypto.timingSafeEqual(secret, Buffer.alloc(X25519_BYTES))) return secret;
    } catch (thrown) {
      // OpenSSL refuses that secret itself, in words that do not say so.
      cause = thrown;
    }
    throw new Error("the host's X25519 value gives a secret of all zeros", { cause });
  }
}
