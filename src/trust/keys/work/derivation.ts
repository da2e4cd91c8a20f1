// What it costs to turn a passphrase into a cipher's key, and how much of that a key file may ask for.
import * as crypto from 'node:crypto';
import bcrypt from 'bcrypt-pbkdf';
import { damaged, KeyProblem } from '../key-problem.js';
import { algorithms, type Derivation } from './algorithms.js';

/** ssh-keygen writes 16 or 24 rounds. OpenSSL writes 2,048 iterations, Java up to 50,000, and others 600,000. */
const MAX_ROUNDS = { bcrypt: 1024, pbkdf2: 10_000_000, pkcs12: 2_000_000 };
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

/** Under an N of 1,024, the hashing before and after scrypt's main loop is what takes the time. */
function scryptWork({ N, r, p }: Derivation & { kind: 'scrypt' }): number {
  return Math.max(N, 1024) * r * p;
}

/** Throws a KeyProblem for a derivation that is past a limit, or cannot be done. */
export function checkDerivation(derivation: Derivation): void {
  const { salt } = derivation;
  if (salt.length > MAX_SALT_BYTES)
    throw tooCostly(derivation, `a salt of ${salt.length} bytes`, MAX_SALT_BYTES);
  if (derivation.kind === 'scrypt') {
    const { N, r, p } = derivation;
    const [work, bytes] = [scryptWork(derivation), 128 * r * (N + p + 2)];
    if (work > MAX_SCRYPT_WORK)
      throw tooCostly(derivation, `an scrypt cost (N * r * p) of ${work}`, MAX_SCRYPT_WORK);
    if (bytes > MAX_SCRYPT_BYTES) throw tooCostly(derivation, `scrypt over ${bytes} bytes`, MAX_SCRYPT_BYTES);
    if (work === 0 || N < 2 || !Number.isInteger(Math.log2(N))) throw damaged();
    return;
  }
  const { kind, rounds } = derivation;
  if (rounds > MAX_ROUNDS[kind]) {
    throw tooCostly(derivation, `${rounds} ${kind === 'bcrypt' ? 'rounds' : 'iterations'}`, MAX_ROUNDS[kind]);
  }
  if (rounds === 0 || (kind === 'bcrypt' && salt.length === 0)) throw damaged();
}

/** A rough guess, good enough to tell a cheap key from a costly one. */
export function costMsOf(derivation: Derivation): number {
  switch (derivation.kind) {
    case 'bcrypt':
      return 7 * derivation.rounds * Math.ceil(derivation.length / 32);
    case 'pbkdf2':
      return derivation.rounds / 250;
    case 'pkcs12':
      return derivation.rounds / 125;
    case 'scrypt':
      return scryptWork(derivation) / 2000;
  }
}

/** Blocks until it is done. Nothing can stop it, so it takes a library's faster code where there is one. */
export function deriveNow(derivation: Derivation): Buffer {
  const { password, salt, length } = derivation;
  if (derivation.kind === 'pbkdf2') {
    return crypto.pbkdf2Sync(password, salt, derivation.rounds, length, derivation.digest);
  }
  if (derivation.kind === 'bcrypt') {
    const derived = Buffer.alloc(length);
    bcrypt.pbkdf(password, password.length, salt, salt.length, derived, length, derivation.rounds);
    return derived;
  }
  const steps = algorithms(crypto).run(derivation);
  for (;;) {
    const step = steps.next();
    if (step.done) return Buffer.from(step.value);
  }
}
