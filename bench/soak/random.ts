import { createHash } from 'node:crypto';

/** A sequence that depends only on its seed and its name. */
export class Random {
  readonly #key: string;
  #drawn = 0;

  constructor(seed: number, name: string) {
    this.#key = `${seed} ${name}`;
  }

  /** From 0 up to 1. */
  next(): number {
    return createHash('sha256').update(`${this.#key} ${this.#drawn++}`).digest().readUInt32BE() / 2 ** 32;
  }

  /** Each order of magnitude is as likely as the next. */
  between(least: number, most: number): number {
    return Math.round(least * (most / least) ** this.next());
  }

  pick<T>(choices: readonly T[]): T {
    return choices[Math.floor(this.next() * choices.length)] as T;
  }
}
