import type { TlsOptions } from 'node:tls';
import { type Address, type BoundAddress, formatAddress } from '../core/address.js';
import { checkObject, optionError, optional, wrongValue } from '../core/check.js';
import { checkDialer, type BoundListener, type Dialer } from '../core/dialer.js';
import type { Reason } from '../core/errors.js';
import { checkAccess, PROXY_OPTIONS, type Credentials, type ProxyOptions } from './access.js';
import { Refusal } from './greeting.js';
import { connectRequest, ESTABLISHED, refusalReply, type Status } from './http-connect-messages.js';
import { listenLocally } from './listener.js';
import { serveClient, type Protocol } from './serve.js';

export interface HttpConnectOptions extends ProxyOptions {
  /** Serves TLS. With `requestCert: true` and a `ca`, clients must present a certificate from that CA. */
  tls?: TlsOptions;
}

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

/** Without a `ca`, a certificate from any public CA would pass. */
function demandsCertificates(tls: TlsOptions | undefined): boolean {
  return tls?.requestCert === true && tls.rejectUnauthorized !== false && Boolean(tls.ca);
}

/** An HTTP proxy that serves CONNECT, and whose connections go through the dialer. */
export async function serveHttpConnect<At extends Address | number>(
  dialer: Dialer,
  options: HttpConnectOptions & { listen: At },
): Promise<BoundListener<BoundAddress<At>>> {
  checkDialer('dialer', dialer);
  const given = checkObject('the options of serveHttpConnect', options, [...PROXY_OPTIONS, 'tls']);
  const tls = optional('tls', given.tls, checkTls);
  const access = await checkAccess(given, {
    checkCredentials,
    hasClientCertificates: demandsCertificates(tls),
    cures: 'credentials or client certificates (tls.requestCert and tls.ca)',
  });
  return listenLocally<At>(dialer, { ...access, tls }, (client) => serveClient(client, httpConnect, access));
}
