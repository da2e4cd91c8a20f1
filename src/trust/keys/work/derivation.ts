// What it costs to turn a passphrase into a cipher's key, and how much of that a key file may ask for.
import type { KeyPair } from '../key-pair.js';
import { damaged, KeyProblem } from '../key-problem.js';
import type { Derivation } from './algorithms.js';

/** ssh-keygen writes 16 or 24 rounds. OpenSSL writes 2,048 iterations, Java up to 50,000, and others 600,000. */
const MAX_ROUNDS = { bcrypt: 1024, pbkdf2: 1_000_000, pkcs12: 2_000_000 };
/** Of N × r × p. OpenSSL writes an eighth of it. */
const MAX_SCRYPT_WORK = 2 ** 20;
/** OpenSSL's own limit. */
const MAX_SCRYPT_BYTES = 32 * 1024 * 1024;
/** Tools write 8 to 64. */
const MAX_SALT_BYTES = 1024;

function tooCostly({ kind }: Derivation, what: string, limit: number): KeyProblem {
  const command =
    kind === 'bcrypt' ? 'ssh-keygen -p -a 100 -f FILE' : 'openssl pkey -aes256 -in FILE -out NEW_FILE';
  return new KeyProblem(
    `is encrypted with ${what}, and the limit is ${limit}. Load it with ssh-add, or convert it with: ${command}`,
  );
}

/** A rough guess, to tell a cheap key from a costly one. Throws a KeyProblem if it is past a limit, or cannot be done. */
function costMsOf(derivation: Derivation): number {
  const { salt, length } = derivation;
  if (salt.length > MAX_SALT_BYTES)
    throw tooCostly(derivation, `a salt of ${salt.length} bytes`, MAX_SALT_BYTES);
  if (derivation.kind === 'scrypt') {
    const { N, r, p } = derivation;
    // Under an N of 1,024, the hashing before and after scrypt's main loop is what takes the time.
    const [work, bytes] = [Math.max(N, 1024) * r * p, 128 * r * (N + p + 2)];
    if (work > MAX_SCRYPT_WORK)
      throw tooCostly(derivation, `an scrypt cost (N * r * p) of ${work}`, MAX_SCRYPT_WORK);
    if (bytes > MAX_SCRYPT_BYTES) throw tooCostly(derivation, `scrypt over ${bytes} bytes`, MAX_SCRYPT_BYTES);
    if (work === 0 || N < 2 || !Number.isInteger(Math.log2(N))) throw damaged();
    return work / 2000;
  }
  const { kind, rounds } = derivation;
  if (rounds > MAX_ROUNDS[kind]) {
    throw tooCostly(derivation, `${rounds} ${kind === 'bcrypt' ? 'rounds' : 'iterations'}`, MAX_ROUNDS[kind]);
  }
  if (rounds === 0 || (kind === 'bcrypt' && salt.length === 0)) throw damaged();
  return rounds * { bcrypt: 7 * Math.ceil(length / 32), pbkdf2: 1 / 1000, pkcs12: 1 / 125 }[kind];
}

/** An encrypted key, read as far as is cheap. All that is left is to stretch its passphrase, and decrypt. */
export class LockedKey {
  readonly derivation: Derivation;
  readonly costMs: number;
  readonly decrypt: (derived: Buffer) => KeyPair;

  constructor(derivation: Derivation, decrypt: (derived: Buffer) => KeyPair) {
    this.derivation = derivation;
    this.costMs = costMsOf(derivation);
    this.decrypt = decrypt;
  }
}
