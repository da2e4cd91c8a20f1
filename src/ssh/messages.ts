// The messages of a login and of channels (RFC 4252 to 4254). Like ssh, we read only the fields that we use, so a host
// may leave out or garble the rest, such as a language tag. A reader throws if a field that we need is cut short.
import type { Endpoint } from '../core/address.js';
import { encodeMessage, type Field, Reader } from '../core/encoding.js';
import { clip, printable } from '../core/text.js';
import type { ChannelRequest } from './connection.js';

/** RFC 4250, section 4.1.2, and RFC 8308. */
export const MSG = {
  DISCONNECT: 1,
  IGNORE: 2,
  UNIMPLEMENTED: 3,
  DEBUG: 4,
  SERVICE_ACCEPT: 6,
  EXT_INFO: 7,
  KEXINIT: 20,
  LAST_KEX: 49,
  USERAUTH_REQUEST: 50,
  USERAUTH_FAILURE: 51,
  USERAUTH_SUCCESS: 52,
  USERAUTH_BANNER: 53,
  /** It means something else under each login method. */
  USERAUTH_METHOD_REPLY: 60,
  USERAUTH_INFO_RESPONSE: 61,
  GLOBAL_REQUEST: 80,
  REQUEST_SUCCESS: 81,
  REQUEST_FAILURE: 82,
  CHANNEL_OPEN: 90,
  CHANNEL_OPEN_CONFIRMATION: 91,
  CHANNEL_OPEN_FAILURE: 92,
  CHANNEL_WINDOW_ADJUST: 93,
  CHANNEL_DATA: 94,
  CHANNEL_EXTENDED_DATA: 95,
  CHANNEL_EOF: 96,
  CHANNEL_CLOSE: 97,
  CHANNEL_REQUEST: 98,
  CHANNEL_SUCCESS: 99,
  CHANNEL_FAILURE: 100,
} as const;

/** The codes with which an open is refused (RFC 4254, section 5.1). Dropbear has no room past 1,000 channels. */
export const REFUSED = { prohibited: 1, connectFailed: 2, unknownType: 3, noRoom: 4 };

/** What a host may say to a client about its login, or about the extensions that bear on that. */
export function isLoginMessage(type: number): boolean {
  if (type === MSG.SERVICE_ACCEPT || type === MSG.EXT_INFO || type === MSG.USERAUTH_METHOD_REPLY) return true;
  return type >= MSG.USERAUTH_FAILURE && type <= MSG.USERAUTH_BANNER;
}

/** A global request, its reply, or a message of a channel. */
export function isConnectionMessage(type: number): boolean {
  if (type >= MSG.CHANNEL_OPEN) return type <= MSG.CHANNEL_FAILURE;
  return type >= MSG.GLOBAL_REQUEST && type <= MSG.REQUEST_FAILURE;
}

/** The most data in one packet, in either direction. */
export const PACKET_BYTES = 32 * 1024;
/** No host name or socket path is longer, and each accepted socket keeps its own. */
const MAX_ADDRESS_BYTES = 255;
/** As many as sshd can put at once. */
const MAX_PROMPTS = 100;

/** Gains the sequence number of a message once that has left. A host names it to say that it has no such message. */
export interface Receipt {
  sequence: number | undefined;
}

/** The fields that follow a message's number. */
export function fieldsOf(payload: Buffer): Reader {
  const fields = new Reader(payload, 'a message of the host');
  fields.byte();
  return fields;
}

/** For words that only explain, and must not cost the connection if they are missing. */
export function readOptionalText(fields: Reader): string {
  try {
    return fields.text();
  } catch {
    return '';
  }
}

export type LoginReply =
  | { type: 'success' }
  | { type: 'failure'; methods: string[]; partial: boolean }
  | { type: 'key-ok' }
  | { type: 'password-expired'; notice: string }
  | { type: 'prompts'; name: string; instructions: string; prompts: { prompt: string; echo: boolean }[] };

/** `method` is that of the oldest request that awaits a reply. Gives nothing if the message cannot answer that. */
export function readLoginReply(type: number, fields: Reader, method?: string): LoginReply | undefined {
  if (type === MSG.USERAUTH_SUCCESS) return { type: 'success' };
  if (type === MSG.USERAUTH_FAILURE) {
    return { type: 'failure', methods: fields.text().split(',').filter(Boolean), partial: fields.boolean() };
  }
  if (method === 'publickey') return { type: 'key-ok' };
  if (method === 'password') return { type: 'password-expired', notice: readOptionalText(fields) };
  if (method !== 'keyboard-interactive') return undefined;
  const [name, instructions, , length] = [fields.text(), fields.text(), fields.bytes(), fields.uint32()];
  if (length > MAX_PROMPTS)
    throw new Error(`the host put ${length} prompts at once, and may put ${MAX_PROMPTS}`);
  const prompts = Array.from({ length }, () => ({ prompt: fields.text(), echo: fields.boolean() }));
  return { type: 'prompts', name, instructions, prompts };
}

export function openMessage(request: ChannelRequest, id: number, windowBytes: number): Buffer {
  const open = (kind: string, ...ends: Field[]): Buffer =>
    encodeMessage(MSG.CHANNEL_OPEN, kind, id, windowBytes, PACKET_BYTES, ...ends);
  if (request === 'session') return open('session');
  if ('path' in request) return open('direct-streamlocal@openssh.com', request.path, '', 0);
  return open('direct-tcpip', request.host, request.port, '127.0.0.1', 0);
}

/** Asks the host to listen at an address or, with the prefix, to stop. */
export function forwardMessage(prefix: '' | 'cancel-', at: Endpoint): Buffer {
  return 'path' in at
    ? encodeMessage(MSG.GLOBAL_REQUEST, `${prefix}streamlocal-forward@openssh.com`, true, at.path)
    : encodeMessage(MSG.GLOBAL_REQUEST, `${prefix}tcpip-forward`, true, at.host, at.port);
}

/** The host's number for a channel, and how much we may send on it. */
export interface HostSide {
  id: number;
  windowBytes: number;
  packetBytes: number;
}

export function readHostSide(fields: Reader): HostSide {
  return { id: fields.uint32(), windowBytes: fields.uint32(), packetBytes: fields.uint32() };
}

/** The ends of a connection to one of our listeners. Gives nothing for any other kind of channel. */
export function readForwardedEnds(kind: string, fields: Reader): [at: Endpoint, from: Endpoint] | undefined {
  const address = (): string => fields.bytes().toString('utf8', 0, MAX_ADDRESS_BYTES);
  const end = (): Endpoint => ({ host: address(), port: fields.uint32() });
  if (kind === 'forwarded-tcpip') return [end(), end()];
  if (kind !== 'forwarded-streamlocal@openssh.com') return undefined;
  const path = address();
  return [{ path }, { path }];
}

/**
 * The signal that ended a command, by Node's name for it. Some hosts add the "SIG" themselves, or their domain. For a
 * signal that RFC 4254 does not list, such as SIGBUS, sshd says "SIG@openssh.com".
 */
export function readSignal(fields: Reader): string {
  const name = readOptionalText(fields).replace(/^SIG|@.*/gs, '');
  return `SIG${printable(clip(name, 32)) || 'UNKNOWN'}`;
}
