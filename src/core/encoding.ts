// The data types of RFC 4251, section 5, of which SSH's messages, keys and certificates are built.

/** A number is a uint32, a boolean one byte, and text or bytes a string with its length in front. */
export type Field = number | boolean | string | Uint8Array;

export function encode(...fields: Field[]): Buffer {
  return Buffer.concat(
    fields.flatMap((field) => {
      if (typeof field === 'boolean') return [Buffer.of(Number(field))];
      if (typeof field === 'number') return [uint32(field)];
      const bytes = typeof field === 'string' ? Buffer.from(field) : field;
      return [uint32(bytes.length), bytes];
    }),
  );
}

/** A message: its number, then its fields. */
export function encodeMessage(type: number, ...fields: Field[]): Buffer {
  return Buffer.concat([Buffer.of(type), encode(...fields)]);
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

function uint32(value: number): Buffer {
  const bytes = Buffer.allocUnsafe(4);
  bytes.writeUInt32BE(value);
  return bytes;
}

/** Reads fields in order. Throws a RangeError where the data ends early. */
export class Reader {
  readonly #data: Buffer;
  #offset = 0;

  constructor(data: Buffer) {
    this.#data = data;
  }

  get remaining(): number {
    return this.#data.length - this.#offset;
  }

  take(length: number): Buffer {
    if (length > this.remaining) throw new RangeError('the data is cut short');
    return this.#data.subarray(this.#offset, (this.#offset += length));
  }

  uint32(): number {
    return this.take(4).readUInt32BE();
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
}
