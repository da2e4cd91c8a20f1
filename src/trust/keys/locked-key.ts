import type { KeyPair } from './key-pair.js';
import { damaged, KeyProblem } from './key-problem.js';
import type { Derivation } from './work/algorithms.js';
import { checkDerivation, deriveNow } from './work/derivation.js';

/** An encrypted key, read as far as is cheap. All that is left is to stretch its passphrase, and decrypt. */
export class LockedKey {
  readonly derivation: Derivation;
  /** Only OpenSSH's format keeps this in the clear. */
  readonly publicBlob: Buffer | undefined;
  readonly #decrypt: (derived: Buffer) => KeyPair;

  /** Throws a KeyProblem if the derivation would cost too much. */
  constructor(derivation: Derivation, decrypt: (derived: Buffer) => KeyPair, publicBlob?: Buffer) {
    checkDerivation(derivation);
    this.derivation = derivation;
    this.publicBlob = publicBlob;
    this.#decrypt = decrypt;
  }

  /** Without the derivation's result, it blocks to work that out. Throws nothing but a KeyProblem. */
  open(derived?: Buffer): KeyPair {
    try {
      return this.#decrypt(derived ?? deriveNow(this.derivation));
    } catch (thrown) {
      throw thrown instanceof KeyProblem ? thrown : damaged();
    }
  }
}
