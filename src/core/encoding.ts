// The data types of RFC 4251, section 5, of which SSH's messages, keys and certificates are built.

/** A number is a uint32, a boolean one byte, and text or bytes a string with its length in front. */
export type Field = number | boolean | string | Uint8Array;

export function encode(...fields: Field[]): Buffer {
  return encodeFrom(0, fields);
}

/** A message: its number, then its fields. */
export function encodeMessage(type: number, ...fields: Field[]): Buffer {
  const message = encodeFrom(1, fields);
  message[0] = type;
  return message;
}

function encodeFrom(start: number, fields: Field[]): Buffer {
  let length = start;
  for (const field of fields) {
    if (typeof field === 'boolean') length += 1;
    else length += typeof field === 'number' ? 4 : 4 + Buffer.byteLength(field);
  }
  const bytes = Buffer.allocUnsafe(length);
  let at = start;
  for (const field of fields) {
    if (typeof field === 'boolean') at = bytes.writeUInt8(Number(field), at);
    else if (typeof field === 'number') at = bytes.writeUInt32BE(field, at);
    else {
      if (typeof field !== 'string') bytes.set(field, at + 4);
      const size = typeof field === 'string' ? bytes.write(field, at + 4) : field.length;
      at = bytes.writeUInt32BE(size, at) + size;
    }
  }
  return bytes;
}

/** A copy in memory of its own. One in Node's shared pool would keep all of that alive, and show it. */
export function copyOf(...parts: Uint8Array[]): Buffer {
  const copy = Buffer.allocUnsafeSlow(parts.reduce((length, part) => length + part.length, 0));
  let at = 0;
  for (const part of parts) {
    copy.set(part, at);
    at += part.length;
  }
  return copy;
}

export function toBigInt(bytes: Buffer): bigint {
  return BigInt(`0x0${bytes.toString('hex')}`);
}

/** A number that is not negative. SSH's and DER's integers are signed, so one whose top bit is set gets a zero in front. */
export function toMpint(value: bigint): Buffer {
  const digits = value.toString(16);
  const padding = digits.length % 2 === 1 ? '0' : /^[89a-f]/.test(digits) ? '00' : '';
  return Buffer.from(padding + digits, 'hex');
}

/** Reads fields in order. Throws a RangeError where the data ends early. */
export class Reader {
  readonly #data: Buffer;
  readonly #what: string;
  #offset = 0;

  constructor(data: Buffer, what = 'the data') {
    this.#what = what;
    this.#data = data;
  }

  get remaining(): number {
    return this.#data.length - this.#offset;
  }

  take(length: number): Buffer {
    return this.#data.subarray(this.#advance(length), this.#offset);
  }

  byte(): number {
    return this.#data.readUInt8(this.#advance(1));
  }

  boolean(): boolean {
    return this.byte() !== 0;
  }

  uint32(): number {
    return this.#data.readUInt32BE(this.#advance(4));
  }

  uint64(): bigint {
    return this.take(8).readBigUInt64BE();
  }

  bytes(): Buffer {
    return this.take(this.uint32());
  }

  text(): string {
    return this.bytes().toString();
  }

  /** Gives where the next field begins, and moves past it. */
  #advance(length: number): number {
    if (length > this.remaining) throw new RangeError(`${this.#what} is cut short`);
    return (this.#offset += length) - length;
  }
}
