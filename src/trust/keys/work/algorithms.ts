// The costly work on keys. A call into OpenSSL runs to its end, so its limit keeps it to about a second. What
// node:crypto lacks is written here, as loops that can be paused and dropped.
import type * as Crypto from 'node:crypto';

interface Stretching {
  password: Uint8Array;
  salt: Uint8Array;
  /** How many bytes to derive. */
  length: number;
}
type Bcrypt = Stretching & { kind: 'bcrypt'; rounds: number };
type Pbkdf2 = Stretching & { kind: 'pbkdf2'; rounds: number; digest: string };
/** It gives `length` bytes of key, and then 8 of IV. */
type Pkcs12 = Stretching & { kind: 'pkcs12'; rounds: number };
type Scrypt = Stretching & { kind: 'scrypt'; N: number; r: number; p: number };

/** The way from a passphrase to a cipher's key. */
export type Derivation = Bcrypt | Pbkdf2 | Pkcs12 | Scrypt;
export type Job = Derivation | { kind: 'sign'; digest: string; data: Uint8Array; key: Crypto.KeyObject };

export interface Algorithms {
  run(job: Job): Steps;
  pkcs12(job: Pkcs12, purpose: number, length: number): Steps;
  bcrypt(job: Bcrypt): Steps;
  bcryptHash(password: Buffer, salt: Buffer): Buffer;
  expandKey(state: Int32Array, key: Buffer, salt?: Buffer): void;
  encipher(state: Int32Array, block: Int32Array): void;
  initialState(): Int32Array;
}

/** Yields wherever it may be paused. */
export type Steps = Generator<undefined, Uint8Array, undefined>;

/**
 * A bundle has no file to start a thread from, so the thread gets this function as text. It may use only its
 * argument and globals. Its parts are methods, since bundlers wrap inner functions in helpers of their own.
 */
export function algorithms(crypto: typeof Crypto): Algorithms {
  let digitsOfPi: Int32Array | undefined;
  return {
    *run(job) {
      switch (job.kind) {
        case 'bcrypt':
          return yield* this.bcrypt(job);
        case 'pkcs12':
          return Buffer.concat([yield* this.pkcs12(job, 1, job.length), yield* this.pkcs12(job, 2, 8)]);
        case 'pbkdf2':
          return crypto.pbkdf2Sync(job.password, job.salt, job.rounds, job.length, job.digest);
        case 'scrypt':
          return crypto.scryptSync(job.password, job.salt, job.length, { N: job.N, r: job.r, p: job.p });
        case 'sign':
          return crypto.sign(job.digest, job.data, job.key);
      }
    },

    /** RFC 7292, appendix B.2, with SHA-1. */
    *pkcs12({ password, salt, rounds }, purpose, length) {
      const input = Buffer.concat(
        [salt, password].map((part) => Buffer.alloc(Math.ceil(part.length / 64) * 64, part)),
      );
      let derived = Buffer.alloc(0);
      while (derived.length < length) {
        let last: Buffer = Buffer.concat([Buffer.alloc(64, purpose), input]);
        for (let round = 1; round <= rounds; round++) {
          last = crypto.hash('sha1', last, 'buffer');
          if (round % 1024 === 0) yield;
        }
        derived = Buffer.concat([derived, last]);
        // Each 64 bytes of the input, as one number, grow by the repeated digest and 1.
        for (let at = input.length - 1, carry = 0; at >= 0; at--) {
          carry = input.readUInt8(at) + last.readUInt8((at % 64) % 20) + (at % 64 === 63 ? 1 : carry >> 8);
          input[at] = carry & 0xff;
        }
      }
      return derived.subarray(0, length);
    },

    /** OpenBSD's bcrypt_pbkdf: PBKDF2 over bcrypt's hash, with the bytes of its blocks interleaved. */
    *bcrypt({ password, salt, rounds, length }) {
      const key = crypto.hash('sha512', password, 'buffer');
      const derived = Buffer.alloc(length);
      const blocks = Math.ceil(length / 32);
      for (let block = 0; block < blocks; block++) {
        const sum = Buffer.alloc(32);
        let last: Buffer = Buffer.concat([salt, Buffer.of(0, 0, 0, block + 1)]);
        for (let round = 0; round < rounds; round++) {
          last = this.bcryptHash(key, crypto.hash('sha512', last, 'buffer'));
          last.forEach((byte, at) => (sum[at] = sum.readUInt8(at) ^ byte));
          yield;
        }
        for (let at = block; at < length; at += blocks) derived[at] = sum.readUInt8((at - block) / blocks);
      }
      return derived;
    },

    bcryptHash(password, salt) {
      const state = this.initialState();
      this.expandKey(state, password, salt);
      for (let count = 0; count < 64; count++) {
        this.expandKey(state, salt);
        this.expandKey(state, password);
      }
      const text = Buffer.from('OxychromaticBlowfishSwatDynamite');
      for (let at = 0; at < text.length; at += 8) {
        const block = Int32Array.of(text.readInt32BE(at), text.readInt32BE(at + 4));
        for (let count = 0; count < 64; count++) this.encipher(state, block);
        block.forEach((word, index) => text.writeInt32LE(word, at + 4 * index));
      }
      return text;
    },

    /** Blowfish's key schedule, with bcrypt's salt. Key and salt have 64 bytes each. */
    expandKey(state, key, salt) {
      for (let at = 0; at < 18; at++) state[at] = (state[at] ?? 0) ^ key.readInt32BE((4 * at) % 64);
      const block = new Int32Array(2);
      for (let at = 0; at < state.length; at += 2) {
        if (salt) {
          block[0] = (block[0] ?? 0) ^ salt.readInt32BE((4 * at) % 64);
          block[1] = (block[1] ?? 0) ^ salt.readInt32BE((4 * at + 4) % 64);
        }
        this.encipher(state, block);
        state[at] = block[0] ?? 0;
        state[at + 1] = block[1] ?? 0;
      }
    },

    /** Blowfish. `state` is its 18 subkeys, and then its four S-boxes of 256 words. */
    encipher(state, block) {
      let left = (block[0] ?? 0) ^ (state[0] ?? 0);
      let right = block[1] ?? 0;
      for (let round = 1; round <= 16; round++) {
        const high = (state[18 + (left >>> 24)] ?? 0) + (state[274 + ((left >>> 16) & 0xff)] ?? 0);
        const mixed = (high ^ (state[530 + ((left >>> 8) & 0xff)] ?? 0)) + (state[786 + (left & 0xff)] ?? 0);
        const next = right ^ mixed ^ (state[round] ?? 0);
        right = left;
        left = next;
      }
      block[0] = right ^ (state[17] ?? 0);
      block[1] = left;
    },

    /** Blowfish starts from the fraction of pi, which is 16 atan(1/5) - 4 atan(1/239). */
    initialState() {
      if (!digitsOfPi) {
        const words = 18 + 4 * 256;
        const one = 1n << BigInt(32 * words + 64);
        const [large = 0n, small = 0n] = [5n, 239n].map((x) => {
          let sum = 0n;
          for (let power = one / x, odd = 1n; power !== 0n; power /= -x * x, odd += 2n) sum += power / odd;
          return sum;
        });
        const fraction = Buffer.from((16n * large - 4n * small).toString(16).slice(1), 'hex');
        digitsOfPi = Int32Array.from({ length: words }, (_, index) => fraction.readInt32BE(4 * index));
      }
      return digitsOfPi.slice();
    },
  };
}
