// The two forms of a RevokedHostKeys file: a key on each line, or the binary list of `ssh-keygen -k`, which
// PROTOCOL.krl in OpenSSH's sources describes. As in ssh, anything that is not understood spoils the whole list.
import { createHash } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Reader } from '../../core/encoding.js';
import { clip } from '../../core/text.js';
import { type Certificate, decodeBareKey } from '../keys/certificate.js';
import { withoutEncodingMarks } from '../keys/pasted-text.js';
import { canonicalKey } from '../keys/public-key.js';

const MAGIC = Buffer.from('SSHKRL\n\0');
const FORMAT_VERSION = 1;
const SECTION = { certificates: 1, keys: 2, sha1: 3, signature: 4, sha256: 5, extension: 255 };
const CERTIFICATES_BY = { serials: 0x20, range: 0x21, bitmap: 0x22, keyIds: 0x23, extension: 0x39 };
const ITEMS_PER_TURN = 2000;

/** Reading yields after each item, so that a long list can leave the event loop its turns. */
type Reading = Generator<undefined, void>;

/** The revoked certificates of one authority. */
interface Revoked {
  serials: Set<bigint>;
  ranges: [first: bigint, last: bigint][];
  bitmaps: [first: bigint, bits: Buffer][];
  keyIds: Set<string>;
}

function digest(hash: 'sha1' | 'sha256', blob: Buffer): string {
  return createHash(hash).update(blob).digest('base64');
}

function hasSerial({ serials, ranges, bitmaps }: Revoked, serial: bigint): boolean {
  const inBitmap = ([first, bits]: [bigint, Buffer]): boolean => {
    const index = Number(serial - first);
    return index >= 0 && (((bits[bits.length - 1 - Math.floor(index / 8)] ?? 0) >> (index % 8)) & 1) === 1;
  };
  return (
    serials.has(serial) ||
    ranges.some(([first, last]) => first <= serial && serial <= last) ||
    bitmaps.some(inBitmap)
  );
}

function skipExtension(reader: Reader): void {
  const [name, critical] = [reader.text(), reader.boolean()];
  reader.bytes();
  if (critical) throw new RangeError(`it needs the extension "${clip(name, 60)}"`);
}

function checkUsedUp(section: Reader): void {
  if (section.remaining > 0) throw new RangeError('a section has bytes to spare');
}

export class RevocationList {
  /** Rejects with a RangeError that says what is wrong. */
  static async parse(bytes: Buffer): Promise<RevocationList> {
    const list = new RevocationList();
    const isBinary = bytes.subarray(0, MAGIC.length).equals(MAGIC);
    const reading = isBinary
      ? list.#readBinary(new Reader(bytes.subarray(MAGIC.length)))
      : list.#readLines(bytes);
    for (let items = 1; !reading.next().done; items++) if (items % ITEMS_PER_TURN === 0) await nextTurn();
    return list;
  }

  /** SHA-1 and SHA-256 alike, which their lengths keep apart. */
  readonly #digests = new Set<string>();
  /** By the authority's key. The empty key stands for every authority. */
  readonly #certificates = new Map<string, Revoked>();

  hasKey(blob: Buffer): boolean {
    return this.#digests.has(digest('sha256', blob)) || this.#digests.has(digest('sha1', blob));
  }

  /** By what the certificate itself is revoked, if it is. */
  revokes({ authority, serial, keyId }: Certificate): string | undefined {
    for (const signer of [authority.toString('base64'), '']) {
      const revoked = this.#certificates.get(signer);
      if (revoked?.keyIds.has(keyId.toString('base64'))) return `key ID "${clip(keyId.toString(), 80)}"`;
      if (revoked && hasSerial(revoked, serial)) return `serial number ${serial}`;
    }
    return undefined;
  }

  *#readLines(bytes: Buffer): Reading {
    for (let start = 0, number = 1; start < bytes.length; number++) {
      const end = bytes.indexOf('\n', start) + 1 || bytes.length;
      const line = withoutEncodingMarks(bytes.toString('utf8', start, end)).trim();
      start = end;
      yield;
      // A lone CR would hide the keys after it in a comment.
      if (line.includes('\r')) throw new RangeError(`line ${number} has a CR in its middle`);
      if (line === '' || line.startsWith('#')) continue;
      const [type = '', base64 = ''] = line.split(/\s+/, 2);
      const blob = decodeBareKey(type, base64);
      if (!blob) throw new RangeError(`line ${number} is not a whole public key`);
      this.#digests.add(digest('sha256', blob));
    }
  }

  *#readBinary(reader: Reader): Reading {
    const version = reader.uint32();
    if (version !== FORMAT_VERSION) throw new RangeError(`its format has version ${version}`);
    reader.take(3 * 8); // its own version, its date and flags
    reader.bytes(); // reserved
    reader.bytes(); // comment
    while (reader.remaining > 0) {
      const type = reader.byte();
      const section = new Reader(reader.bytes());
      yield;
      if (type === SECTION.signature) {
        // The section held the key, and this is the signature. ssh checks neither.
        reader.bytes();
        continue;
      }
      if (type === SECTION.certificates) yield* this.#readCertificates(section);
      else if (type === SECTION.keys) yield* this.#readKeys(section);
      else if (type === SECTION.sha1) yield* this.#readKeys(section, 20);
      else if (type === SECTION.sha256) yield* this.#readKeys(section, 32);
      else if (type === SECTION.extension) skipExtension(section);
      else throw new RangeError(`it has a section of the unknown type ${type}`);
      checkUsedUp(section);
    }
  }

  /** Whole keys, or their digests of this length. */
  *#readKeys(section: Reader, digestBytes?: number): Reading {
    while (section.remaining > 0) {
      const item = section.bytes();
      if (digestBytes && item.length !== digestBytes)
        throw new RangeError('a fingerprint has the wrong length');
      this.#digests.add(digestBytes ? item.toString('base64') : digest('sha256', canonicalKey(item)));
      yield;
    }
  }

  *#readCertificates(section: Reader): Reading {
    const authority = canonicalKey(section.bytes()).toString('base64');
    section.bytes(); // reserved
    const revoked: Revoked = this.#certificates.get(authority) ?? {
      serials: new Set(),
      ranges: [],
      bitmaps: [],
      keyIds: new Set(),
    };
    this.#certificates.set(authority, revoked);
    while (section.remaining > 0) {
      const type = section.byte();
      const part = new Reader(section.bytes());
      if (type === CERTIFICATES_BY.serials) {
        for (; part.remaining > 0; yield) revoked.serials.add(part.uint64());
      } else if (type === CERTIFICATES_BY.keyIds) {
        for (; part.remaining > 0; yield) revoked.keyIds.add(part.bytes().toString('base64'));
      } else if (type === CERTIFICATES_BY.range) {
        const [first, last] = [part.uint64(), part.uint64()];
        if (first > last) throw new RangeError('a range of serial numbers ends before it starts');
        revoked.ranges.push([first, last]);
      } else if (type === CERTIFICATES_BY.bitmap) {
        revoked.bitmaps.push([part.uint64(), part.bytes()]);
      } else if (type === CERTIFICATES_BY.extension) {
        skipExtension(part);
      } else {
        throw new RangeError(`it revokes certificates in the unknown way ${type}`);
      }
      checkUsedUp(part);
      yield;
    }
  }
}
