// As much of ASN.1's DER (X.690) as it takes to see what a key is, and what it would cost, before OpenSSL does.

export const INTEGER = 0x02;
export const BIT_STRING = 0x03;
export const OCTET_STRING = 0x04;
const OBJECT_IDENTIFIER = 0x06;
export const SEQUENCE = 0x30;
/** No part of a key that we look into has more. */
const MAX_FIELDS = 16;

export interface DerValue {
  tag: number;
  body: Buffer;
  /** With its header. It is more than there is, if the value is cut short. */
  size: number;
}

/** The value at the start of `bytes`. Like all that follows, it throws a RangeError for what is malformed. */
export function readDer(bytes: Buffer): DerValue {
  const first = bytes.readUInt8(1);
  const start = first < 0x80 ? 2 : 2 + first - 0x80;
  const size = start + (first < 0x80 ? first : bytes.readUIntBE(2, start - 2));
  return { tag: bytes.readUInt8(), body: bytes.subarray(start, size), size };
}

export function bodyOf(value: DerValue | undefined, tag: number): Buffer {
  if (value?.tag !== tag) throw new RangeError('a field is missing, or of another type');
  return value.body;
}

export function fieldsOf(sequence: DerValue | undefined): DerValue[] {
  const fields: DerValue[] = [];
  for (let rest = bodyOf(sequence, SEQUENCE); rest.length > 0;) {
    const field = readDer(rest);
    if (field.size > rest.length || fields.push(field) > MAX_FIELDS) throw new RangeError('a bad sequence');
    rest = rest.subarray(field.size);
  }
  return fields;
}

/** Read as unsigned. A huge one loses its last digits, or is Infinity. */
export function numberOf(value: DerValue | undefined): number {
  return bodyOf(value, INTEGER).reduce((sum, byte) => sum * 256 + byte, 0);
}

/** The object identifier of an AlgorithmIdentifier, with dots. */
export function idOf(value: DerValue | undefined): string {
  const id = readDer(bodyOf(value, SEQUENCE));
  const arcs: number[] = [];
  let arc = 0;
  for (const byte of bodyOf(id, OBJECT_IDENTIFIER).subarray(0, 64)) {
    arc = arc * 128 + (byte & 0x7f);
    if (byte & 0x80) continue;
    // The first number holds two arcs.
    const top = Math.min(Math.floor(arc / 40), 2);
    arcs.push(...(arcs.length === 0 ? [top, arc - 40 * top] : [arc]));
    arc = 0;
  }
  return arcs.join('.');
}
