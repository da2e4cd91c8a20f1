// The private parts of ssh2 that this folder touches. A package manager's override can install another version
// than the pinned one, so each connection looks for them before it sends a credential.
import { configError } from '../../core/check.js';

/** `field` is one that must be there, and may still be undefined. */
type Kind = 'function' | 'number' | 'string' | 'field';
type Parts = Record<string, Kind>;

const functions = (owner: string, ...names: string[]): Parts =>
  Object.fromEntries(names.map((name) => [`${owner}.${name}`, 'function']));

export const CLIENT_PARTS: Parts = {
  ...functions('_callbacks', 'push'),
  ...functions(
    '_protocol',
    'ping',
    'requestFailure',
    'session',
    'exec',
    'signal',
    'rekey',
    '_parse',
    '_onPayload',
  ),
  ...functions(
    '_protocol',
    'directTcpip',
    'openssh_directStreamLocal',
    'channelOpenConfirm',
    'channelOpenFail',
  ),
  ...functions(
    '_protocol',
    'channelData',
    'channelWindowAdjust',
    'channelFailure',
    'channelEOF',
    'channelClose',
  ),
  ...functions('_protocol._handlers', 'SERVICE_ACCEPT', 'DISCONNECT', 'GLOBAL_REQUEST', 'EXT_INFO'),
  ...functions('_protocol._handlers', 'USERAUTH_SUCCESS', 'USERAUTH_FAILURE', 'USERAUTH_PK_OK'),
  ...functions(
    '_protocol._handlers',
    'USERAUTH_PASSWD_CHANGEREQ',
    'USERAUTH_INFO_REQUEST',
    'USERAUTH_BANNER',
  ),
  ...functions('_protocol._handlers', 'CHANNEL_OPEN', 'CHANNEL_OPEN_CONFIRMATION', 'CHANNEL_OPEN_FAILURE'),
  ...functions('_protocol._handlers', 'CHANNEL_DATA', 'CHANNEL_EXTENDED_DATA', 'CHANNEL_WINDOW_ADJUST'),
  ...functions('_protocol._handlers', 'CHANNEL_REQUEST', 'CHANNEL_SUCCESS', 'CHANNEL_FAILURE'),
  ...functions('_protocol._handlers', 'CHANNEL_EOF', 'CHANNEL_CLOSE'),
  ...functions('_protocol._packetRW.write', 'alloc', 'finalize'),
  ...functions('_protocol._authsQueue', 'push'),
  ...functions('_protocol._cipher', 'allocPacket', 'encrypt'),
  '_protocol._packetRW.write.allocStart': 'number',
  _forwarding: 'field',
  '_protocol._handlers.DEBUG': 'field',
  '_protocol._decipher': 'field',
  '_protocol._kex': 'field',
  '_protocol._kexinit': 'field',
  '_protocol._offer': 'field',
  '_protocol._queue': 'field',
  '_protocol._remoteIdentRaw': 'field',
};

/** The lists of algorithms, which are read once, when this package loads. */
const OFFER_PARTS: Parts = functions(
  '_protocol._offer.lists',
  ...['kex', 'serverHostKey', 'cs.cipher', 'cs.mac'].map((list) => `${list}.array.filter`),
);

/** These exist only once the host has spoken, so they are looked for at the start of each key exchange. */
export const EXCHANGE_PARTS: Parts = {
  type: 'string',
  generateKeys: 'function',
  getPublicKey: 'function',
  convertPublicKey: 'function',
  computeSecret: 'function',
  sessionID: 'field',
  _dh: 'field',
  _public: 'field',
  _remoteKexinit: 'field',
  _hostKey: 'field',
  '_protocol._decipher.inSeqno': 'number',
  '_protocol._decipher._onPayload': 'function',
};

/** What an exchange has besides, by its `type`. */
export const PARTS_BY_EXCHANGE_TYPE: Record<string, Parts> = {
  group: { groupName: 'string' },
  groupex: { _prime: 'field', _generator: 'field' },
};

function lacking(root: unknown, parts: Parts): string[] {
  const has = (path: string, kind: Kind): boolean => {
    const keys = path.split('.');
    const last = keys.pop() ?? '';
    const inside = (at: unknown): Record<string, unknown> => Object(at) as Record<string, unknown>;
    const owner = inside(keys.reduce((at, key) => inside(at)[key], root));
    return kind === 'field' ? last in owner : typeof owner[last] === kind;
  };
  return Object.entries(parts).flatMap(([path, kind]) => (has(path, kind) ? [] : path));
}

/** Throws a `config` error that names what a client lacks. `connect` must have been called on it. */
export function checkContract(client: object): void {
  refuseIfAny(lacking(client, CLIENT_PARTS));
}

/** The same, for a client's lists of algorithms. */
export function checkOffer(client: object): void {
  refuseIfAny(lacking(client, OFFER_PARTS));
}

/** The same, for the object that ssh2 makes for one key exchange. */
export function checkExchange(exchange: { type: string }): void {
  const parts = { ...EXCHANGE_PARTS, ...PARTS_BY_EXCHANGE_TYPE[exchange.type] };
  refuseIfAny(lacking(exchange, parts).map((path) => `_protocol._kex.${path}`));
}

function refuseIfAny(missing: string[]): void {
  if (missing.length > 0) {
    throw configError(`this ssh2 lacks ${missing.join(', ')}. Install the version that tunnelpool pins`);
  }
}
