// SOCKS5 (RFC 1928) and its password login (RFC 1929). No message can exceed 513 bytes.
import { type Address, type BoundAddress, canonicalHost, checkHostname, checkPort } from '../core/address.js';
import { checkObject, optionError } from '../core/check.js';
import { checkDialer, type BoundListener, type Dialer } from '../core/dialer.js';
import { messageOf } from '../core/errors.js';
import { checkAccess, PROXY_OPTIONS, type Credentials, type ProxyOptions, type Target } from './access.js';
import { Refusal, type Message } from './greeting.js';
import { listenLocally } from './listener.js';
import { serveClient, type Protocol } from './serve.js';

const VERSION = 5;
const LOGIN_VERSION = 1;
const CONNECT = 1;
const ADDRESS = { ipv4: 1, name: 3, ipv6: 4 } as const;

const METHOD = { none: 0, password: 2, unacceptable: 0xff } as const;

const MAX_CREDENTIAL_BYTES = 255;

const CODE = { succeeded: 0, failure: 1, badCommand: 7, badAddressType: 8 } as const;
const CODE_OF_ERROR: Partial<Record<string, number>> = {
  EPERM: 2,
  ENETUNREACH: 3,
  EHOSTUNREACH: 4,
  ENOTFOUND: 4,
  ECONNREFUSED: 5,
  ETIMEDOUT: 6,
};

function methodReply(method: number): Buffer {
  return Buffer.of(VERSION, method);
}

function loginReply(admitted: boolean): Buffer {
  return Buffer.of(LOGIN_VERSION, admitted ? 0 : 1);
}

/** SSH does not tell which address the host connected from, so the bound address is 0.0.0.0:0. */
function requestReply(code: number): Buffer {
  return Buffer.of(VERSION, code, 0, ADDRESS.ipv4, 0, 0, 0, 0, 0, 0);
}

/** The bytes that the length byte at `offset` counts, once they are all there. */
function counted(bytes: Buffer, offset: number): Buffer | undefined {
  const length = bytes[offset];
  if (length === undefined || bytes.length <= offset + length) return undefined;
  return bytes.subarray(offset + 1, offset + 1 + length);
}

function checkVersion(bytes: Buffer, version: number, message: Message<unknown>): void {
  const given = bytes[0] ?? version;
  if (given !== version)
    throw message.unfinished(`not SOCKS5: a message has version ${given}, not ${version}`);
}

export const methods: Message<number[]> = {
  parse(bytes) {
    checkVersion(bytes, VERSION, methods);
    const offered = counted(bytes, 1);
    return offered && { value: [...offered], length: 2 + offered.length };
  },
  unfinished: (cause) => new Refusal(cause, methodReply(METHOD.unacceptable)),
};

export const login: Message<{ username: Buffer; password: Buffer }> = {
  parse(bytes) {
    checkVersion(bytes, LOGIN_VERSION, login);
    const username = counted(bytes, 1);
    const password = username && counted(bytes, 2 + username.length);
    return password && { value: { username, password }, length: 3 + username.length + password.length };
  },
  unfinished: (cause) => new Refusal(cause, loginReply(false)),
};

function hostOf(type: number, address: Buffer): string {
  if (type === ADDRESS.ipv4) return address.join('.');
  if (type === ADDRESS.ipv6) return canonicalHost(address.toString('hex').replace(/(.{4})(?=.)/g, '$1:'));
  return checkHostname('the target', address.subarray(1).toString());
}

function addressLength(type: number, firstByte: number): number {
  if (type === ADDRESS.ipv4) return 4;
  if (type === ADDRESS.ipv6) return 16;
  if (type === ADDRESS.name) return 1 + firstByte;
  throw new Refusal(`SOCKS5 has no address type ${type}`, requestReply(CODE.badAddressType));
}

export const request: Message<Target> = {
  parse(bytes) {
    checkVersion(bytes, VERSION, request);
    const [, command, , type, firstByte = 0] = bytes;
    if (type === undefined) return undefined;
    if (command !== CONNECT) throw new Refusal('only CONNECT is served', requestReply(CODE.badCommand));
    const portAt = 4 + addressLength(type, firstByte);
    if (bytes.length < portAt + 2) return undefined;
    try {
      const host = hostOf(type, bytes.subarray(4, portAt));
      const port = checkPort("the target's port", bytes.readUInt16BE(portAt));
      return { value: { host, port }, length: portAt + 2 };
    } catch (error) {
      throw request.unfinished(messageOf(error));
    }
  },
  unfinished: (cause) => new Refusal(cause, requestReply(CODE.failure)),
};

export const socks5: Protocol = {
  async greet(greeting, admits) {
    const method = admits ? METHOD.password : METHOD.none;
    if (!(await greeting.read(methods)).includes(method)) {
      const cause = admits ? 'the client has no password' : 'the client insists on a login';
      throw new Refusal(cause, methodReply(METHOD.unacceptable), 'auth');
    }
    greeting.reply(methodReply(method));
    if (admits) {
      const { username, password } = await greeting.read(login);
      if (!admits(username, password)) throw new Refusal('wrong user or password', loginReply(false), 'auth');
      greeting.reply(loginReply(true));
    }
    return greeting.read(request);
  },
  accepted: requestReply(CODE.succeeded),
  failed: ({ code }) => requestReply(CODE_OF_ERROR[code] ?? CODE.failure),
};

function checkCredentials(credentials: Credentials): void {
  for (const key of ['username', 'password'] as const) {
    if (Buffer.byteLength(credentials[key]) > MAX_CREDENTIAL_BYTES) {
      throw optionError(`credentials.${key}`, `is longer than the ${MAX_CREDENTIAL_BYTES} bytes of SOCKS5`);
    }
  }
}

/** Like `ssh -D`: a SOCKS5 proxy whose connections go through the dialer. Names resolve on the host. */
export async function serveSocks5<At extends Address | number>(
  dialer: Dialer,
  options: ProxyOptions & { listen: At },
): Promise<BoundListener<BoundAddress<At>>> {
  checkDialer('dialer', dialer);
  const given = checkObject('the options of serveSocks5', options, PROXY_OPTIONS);
  const access = await checkAccess(given, checkCredentials, 'credentials');
  return listenLocally<At>(dialer, access, (client) => serveClient(client, socks5, access));
}
