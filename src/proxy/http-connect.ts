// HTTP CONNECT (RFC 9110, 9.3.6).
import { Server as TlsServer, type TlsOptions } from 'node:tls';
import {
  type Address,
  type BoundAddress,
  checkHostname,
  type Endpoint,
  formatAddress,
  parseAddress,
} from '../core/address.js';
import { checkObject, optionError, optional, wrongValue } from '../core/check.js';
import { checkDialer, type BoundListener, type Dialer } from '../core/dialer.js';
import { messageOf, type Reason } from '../core/errors.js';
import { printable } from '../core/text.js';
import { checkAccess, PROXY_OPTIONS, type Credentials, type ProxyOptions, type Target } from './access.js';
import { Refusal, type Message } from './greeting.js';
import { listenLocally } from './listener.js';
import { serveClient, type Protocol } from './serve.js';

export interface HttpConnectOptions extends ProxyOptions {
  /** Serves TLS. With `requestCert: true` and a `ca`, clients must present a certificate from that CA. */
  tls?: TlsOptions;
}

export interface HttpConnectListener<Bound extends Endpoint = Endpoint> extends BoundListener<Bound> {
  /** Gives new clients another `key`, `cert` or `ca`. What it leaves out stays, and so do open connections. */
  setSecureContext(changes: Pick<TlsOptions, 'key' | 'cert' | 'pfx' | 'passphrase' | 'ca' | 'crl'>): void;
}

export const MAX_HEAD_BYTES = 16 * 1024;

type Status = 400 | 403 | 407 | 502 | 503 | 504;

interface ConnectRequest {
  to: Target;
  /** From `Proxy-Authorization: Basic`. */
  login?: { username: Buffer; password: Buffer };
}

/** No header and no body: kube-apiserver gives up on a proxy that sends anything along with this. */
const ESTABLISHED = Buffer.from('HTTP/1.1 200 Connection established\r\n\r\n');

/** The cause goes in the reason phrase, which is all that kubectl shows. Only visible ASCII gets there. */
export function refusalReply(status: Status, cause: string): Buffer {
  const reason = printable(cause).replace(/[^ -~]/gu, '?');
  const lines = [
    `HTTP/1.1 ${status} ${reason}`,
    ...(status === 407 ? ['Proxy-Authenticate: Basic realm="tunnelpool", charset="UTF-8"'] : []),
    'Content-Length: 0',
    'Connection: close',
  ];
  return Buffer.from(`${lines.join('\r\n')}\r\n\r\n`);
}

function badRequest(cause: string): Refusal {
  return new Refusal(cause, refusalReply(400, cause));
}

function targetOf(requestLine: string): Target {
  const authority = /^CONNECT (\S+) HTTP\/1\.[01]$/.exec(requestLine)?.[1];
  if (authority === undefined) throw badRequest('the request line is not "CONNECT host:port HTTP/1.1"');
  // The error would repeat it, and so put a password in the log.
  if (authority.includes('@')) throw badRequest('the target holds a user. Send that in Proxy-Authorization');
  let to;
  try {
    to = parseAddress('the target', Buffer.from(authority, 'latin1').toString(), checkHostname);
  } catch (error) {
    throw badRequest(messageOf(error));
  }
  if ('path' in to) throw badRequest('the target is a path. Give host:port');
  return to;
}

function loginOf(headers: string[]): ConnectRequest['login'] {
  const token = headers
    .map((header) => /^proxy-authorization:[ \t]*basic +([a-z\d+/]+=*)[ \t]*$/i.exec(header)?.[1])
    .find((found) => found !== undefined);
  const pair = Buffer.from(token ?? '', 'base64');
  const colon = pair.indexOf(':');
  return colon < 0 ? undefined : { username: pair.subarray(0, colon), password: pair.subarray(colon + 1) };
}

export const connectRequest: Message<ConnectRequest> = {
  parse(bytes) {
    const text = bytes.toString('latin1', 0, MAX_HEAD_BYTES);
    // A client that speaks TLS or SOCKS would never send the end of a line.
    if (!'CONNECT '.startsWith(text.slice(0, 8))) throw badRequest('this proxy serves only HTTP CONNECT');
    const end = /\n\r?\n/.exec(text);
    if (!end) {
      if (text.length < MAX_HEAD_BYTES) return undefined;
      throw badRequest(`the request is longer than ${MAX_HEAD_BYTES} bytes`);
    }
    const [requestLine = '', ...headers] = text.slice(0, end.index).replace(/\r$/, '').split(/\r?\n/);
    // The Host header is no guide: kube-apiserver sends 127.0.0.1 for every target.
    const to = targetOf(requestLine);
    if (!headers.every((header) => /^[\w!#$%&'*+.^`|~-]+:[\t -~\x80-\xff]*$/.test(header))) {
      throw badRequest('a header is malformed');
    }
    return { value: { to, login: loginOf(headers) }, length: end.index + end[0].length };
  },
  unfinished: badRequest,
};

const STATUS_OF_ERROR: Partial<Record<string, Status>> = {
  EPERM: 403,
  EHOSTUNREACH: 503,
  ENOBUFS: 503,
  ECANCELED: 503,
  ETIMEDOUT: 504,
};

/** Each is followed by the target. */
const PHRASES: Partial<Record<Reason, string>> = {
  'target-prohibited': 'not allowed to connect to',
  'target-unreachable': 'could not connect to',
  'no-host': 'no tunnel is up for',
  overloaded: 'too busy to connect to',
  closed: 'shutting down, and not connecting to',
  timeout: 'timed out connecting to',
  config: 'not set up to connect to',
};

const httpConnect: Protocol = {
  async greet(greeting, admits) {
    const { to, login } = await greeting.read(connectRequest);
    if (!admits || (login && admits(login.username, login.password))) return to;
    const cause = login ? 'wrong user or password' : 'this proxy needs a user and password';
    throw new Refusal(cause, refusalReply(407, cause), 'auth');
  },
  accepted: ESTABLISHED,
  failed: ({ reason, code }, to) =>
    refusalReply(
      STATUS_OF_ERROR[code] ?? 502,
      `${PHRASES[reason] ?? 'the tunnel failed on the way to'} ${formatAddress(to)}`,
    ),
};

function checkCredentials({ username }: Credentials): void {
  if (username.includes(':'))
    throw optionError('credentials.username', 'holds a colon, which HTTP Basic forbids');
}

function checkTls(name: string, value: unknown): TlsOptions {
  if (typeof value !== 'object' || value === null) throw wrongValue(name, 'an object', value);
  const tls: TlsOptions = { ...value };
  // Node would start, and fail every handshake.
  if (!(tls.key && tls.cert) && !tls.pfx && !tls.SNICallback && !tls.pskCallback) {
    throw optionError(name, 'needs key and cert, or pfx');
  }
  return tls;
}

/** Node's own `setSecureContext` forgets every option that it is not given again. */
function renewTls(servers: TlsServer[], tls: TlsOptions | undefined, changes: unknown): TlsOptions {
  if (!tls) throw optionError('tls', 'was not given, so this proxy has no certificate to replace');
  const given = checkObject('tls', changes, ['key', 'cert', 'pfx', 'passphrase', 'ca', 'crl']);
  const renewed = checkTls('tls', { ...tls, ...given });
  if (tls.ca && !renewed.ca)
    throw optionError('tls.ca', 'is empty, which would admit clients of any public CA');
  try {
    for (const server of servers) server.setSecureContext(renewed);
  } catch (error) {
    throw optionError('tls', `cannot be used: ${messageOf(error)}`, error);
  }
  return renewed;
}

/** An HTTP proxy that serves CONNECT, and whose connections go through the dialer. */
export async function serveHttpConnect<At extends Address | number>(
  dialer: Dialer,
  options: HttpConnectOptions & { listen: At },
): Promise<HttpConnectListener<BoundAddress<At>>> {
  checkDialer('dialer', dialer);
  const given = checkObject('the options of serveHttpConnect', options, [...PROXY_OPTIONS, 'tls']);
  let tls = optional('tls', given.tls, checkTls);
  // Without a `ca`, a certificate from any public CA would pass.
  const demandsCertificates = tls?.requestCert === true && tls.rejectUnauthorized !== false && tls.ca;
  const cures = 'credentials or client certificates (tls.requestCert and tls.ca)';
  const access = await checkAccess(given, checkCredentials, demandsCertificates ? undefined : cures);
  let servers: TlsServer[] = [];
  const listener = await listenLocally<At>(
    dialer,
    { ...access, tls, onBound: (bound) => (servers = bound.filter((server) => server instanceof TlsServer)) },
    (client) => serveClient(client, httpConnect, access),
  );
  return Object.assign(listener, {
    setSecureContext(changes: unknown): void {
      tls = renewTls(servers, tls, changes);
    },
  });
}
