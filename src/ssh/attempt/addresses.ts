/** A name may have hundreds. The others get their turn in later attempts. */
const MAX_TRIED = 4;

/** The addresses of a host's name, in the order in which one attempt tries them. */
export class Addresses {
  /** Where a connection may leave from. Empty if the system chooses. */
  readonly sources: readonly string[];
  readonly #failedBefore: Set<string>;
  #untried: string[];
  #tried = 0;

  /** `failedBefore` lasts from one attempt to the next. Its addresses go last, the latest to fail at the very end. */
  constructor(
    { addresses: resolved, sources }: { addresses: string[]; sources: string[] },
    failedBefore = new Set<string>(),
  ) {
    this.sources = sources;
    for (const address of failedBefore) if (!resolved.includes(address)) failedBefore.delete(address);
    this.#failedBefore = failedBefore;
    this.#untried = [...resolved.filter((address) => !failedBefore.has(address)), ...failedBefore];
  }

  get untried(): readonly string[] {
    return this.#tried < MAX_TRIED ? this.#untried : [];
  }

  /** It took the TCP connection, and then failed. */
  failed(address: string): void {
    this.#tried++;
    this.#untried = this.#untried.filter((each) => each !== address);
    this.#failedBefore.delete(address);
    this.#failedBefore.add(address);
  }
}
