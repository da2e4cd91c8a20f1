const NO_BYTES: Buffer = Buffer.alloc(0);

export interface ParsingProtocol {
  /** Reads from `start` on. It returns where it stopped, or nothing if it took all. */
  _parse(chunk: Buffer, start: number, end: number): number | undefined;
  /** There is none before the version line, and a new one after each key exchange. */
  _decipher?: { _onPayload: (payload: Buffer) => unknown };
}

/**
 * Drives ssh2's parser one packet at a time. Left alone, it handles all that a read holds in one go, and a read can
 * hold tens of thousands of packets. `next` throws if the host breaks the protocol.
 */
export class PacketParser {
  readonly #protocol: ParsingProtocol;
  #chunk = NO_BYTES;
  #offset = 0;
  #payload: Buffer | undefined;

  constructor(protocol: ParsingProtocol) {
    this.#protocol = protocol;
  }

  /** How many bytes of the chunk are not yet parsed. */
  get remaining(): number {
    return this.#chunk.length - this.#offset;
  }

  /** Call it only once `next` has given nothing. */
  feed(chunk: Buffer): void {
    this.#chunk = chunk;
    this.#offset = 0;
  }

  /** The payload of the next whole packet. Handle it before asking for another, since it may change the keys. */
  next(): Buffer | undefined {
    while (!this.#payload && this.#offset < this.#chunk.length) this.#parse();
    const payload = this.#payload;
    this.#payload = undefined;
    // An idle tunnel must not keep its last read alive.
    if (this.remaining === 0) this.feed(NO_BYTES);
    return payload;
  }

  #parse(): void {
    const decipher = this.#protocol._decipher;
    const handler = decipher?._onPayload;
    const end = this.#chunk.length;
    if (decipher) decipher._onPayload = this.#keep;
    try {
      this.#offset = this.#protocol._parse(this.#chunk, this.#offset, end) ?? end;
    } finally {
      if (decipher && handler) decipher._onPayload = handler;
    }
  }

  /** `false` makes the decipher stop after this packet. */
  readonly #keep = (payload: Buffer): false => {
    this.#payload = payload;
    return false;
  };
}
