// Every private part of ssh2 that we touch: its types, and a list by which each connection looks for it before a
// credential is sent. A package manager's override can install another version than the pinned one.
// Each is reached from a client. A bundler that is told to leave out `ssh2` would still take in `ssh2/lib/…`.
import { configError } from '../../core/check.js';

export interface Protocol {
  /** Sends our version line. */
  start(): void;
  /** Reads the host's version line, and then sends our KEXINIT. */
  parse(chunk: Buffer, start: number, end: number): void;
  /** Sends our KEXINIT, unless it has been sent. */
  rekey(): void;
  /** The host's version line, as the key exchange hashes it. */
  _remoteIdentRaw: Buffer | undefined;
  _offer: Offer;
  /** ssh2 stores each key exchange here, and then starts it. */
  _kex: Exchange | undefined;
  /** Each key exchange makes a new cipher and a new decipher. */
  _cipher: Cipher;
  /** There is none before the version line. */
  _decipher: Decipher;
}

/** A KEXINIT. It is written from the lists that it was made with, and the host's is held against each `array`. */
export interface Offer {
  lists: Record<'kex' | 'serverHostKey', { array: string[] }> & {
    cs: Record<'cipher' | 'mac', { array: string[] }>;
  };
}

export interface Cipher {
  /** The number of the next packet. */
  outSeqno: number;
  /** An empty packet: five bytes of header, room for the payload, and padding. */
  allocPacket(payloadBytes: number): Buffer;
  /** Also writes it. */
  encrypt(packet: Buffer): void;
}

export interface Decipher {
  /** The number of the next packet. */
  inSeqno: number;
  /** Reads from `start` on, and may decrypt in place. It gives where it stopped, or nothing if it took all. */
  decrypt(chunk: Buffer, start: number, end: number): number | undefined;
  /** Hears each packet. `false` makes `decrypt` stop after it. */
  _onPayload: (payload: Buffer) => unknown;
  /** The length of the packet that is being read, and what has come of it. */
  _len: number;
  _packet: Uint8Array | null;
}

export type Exchange = {
  sessionID: Buffer;
  /** Called before each use of `_dh` and `_public`, which it fills the first time. */
  generateKeys(): void;
  /** Our value, for the first message and again for the hash. */
  getPublicKey(): Buffer;
  /** The host's value, for the hash. */
  convertPublicKey(value: Buffer): Buffer;
  computeSecret(value: Buffer): Buffer;
  _dh: { publicValue: Buffer } | null;
  _public: Buffer | null;
  _remoteKexinit: Buffer;
  _hostKey: Buffer | undefined;
} & (
  | { type: '25519' | 'ecdh' }
  | { type: 'group'; groupName: string }
  /** The host has sent its prime and generator by the time that keys are wanted. */
  | { type: 'groupex'; _prime: Buffer; _generator: Buffer; _prefBits: number }
);

/** `field` is one that must be there, and may still be undefined. */
type Parts = Record<string, 'function' | 'number' | 'string' | 'object' | 'field'>;

/** Paths from a client's `_protocol`. */
export const PROTOCOL_PARTS: Parts = {
  start: 'function',
  parse: 'function',
  rekey: 'function',
  _remoteIdentRaw: 'field',
  '_offer.constructor': 'function',
  '_offer.lists.kex.array': 'object',
  '_offer.lists.serverHostKey.array': 'object',
  '_offer.lists.cs.cipher.array': 'object',
  '_offer.lists.cs.mac.array': 'object',
  _kex: 'field',
  _decipher: 'field',
  '_cipher.outSeqno': 'number',
  '_cipher.allocPacket': 'function',
  '_cipher.encrypt': 'function',
};

/** These exist only once the host has spoken. They are looked for in each decipher, and in each key exchange. */
export const DECIPHER_PARTS: Parts = {
  inSeqno: 'number',
  decrypt: 'function',
  _onPayload: 'function',
  _len: 'number',
  _packet: 'field',
};

export const EXCHANGE_PARTS: Parts = {
  type: 'string',
  sessionID: 'field',
  generateKeys: 'function',
  getPublicKey: 'function',
  convertPublicKey: 'function',
  computeSecret: 'function',
  _dh: 'field',
  _public: 'field',
  _remoteKexinit: 'field',
  _hostKey: 'field',
};

/** What an exchange has besides, by its `type`. */
export const PARTS_BY_EXCHANGE_TYPE: Record<string, Parts> = {
  group: { groupName: 'string' },
  groupex: { _prime: 'field', _generator: 'field', _prefBits: 'number' },
};

/** Throws a `config` error that names what `root` lacks. */
export function checkParts(name: string, root: unknown, parts: Parts): void {
  const inside = (at: unknown): Record<string, unknown> => Object(at) as Record<string, unknown>;
  const lacking = Object.entries(parts).flatMap(([path, kind]) => {
    const keys = path.split('.');
    const last = keys.pop() ?? '';
    const owner = inside(keys.reduce((at, key) => inside(at)[key], root));
    return (kind === 'field' ? last in owner : typeof owner[last] === kind) ? [] : `${name}.${path}`;
  });
  if (lacking.length === 0) return;
  throw configError(`this ssh2 lacks ${lacking.join(', ')}. Install the version that tunnelpool pins`);
}

/** The private side of a client on which `connect` has been called. */
export function protocolOf(client: object): Protocol {
  const protocol = (client as { _protocol: Protocol })._protocol;
  checkParts('_protocol', protocol, PROTOCOL_PARTS);
  return protocol;
}
