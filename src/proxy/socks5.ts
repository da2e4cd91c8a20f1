import type { Address, BoundAddress } from '../core/address.js';
import { checkObject, optionError } from '../core/check.js';
import { checkDialer, type BoundListener, type Dialer } from '../core/dialer.js';
import { checkAccess, PROXY_OPTIONS, type Credentials, type ProxyOptions } from './access.js';
import { Refusal } from './greeting.js';
import { listenLocally } from './listener.js';
import { serveClient, type Protocol } from './serve.js';
import {
  CODE,
  login,
  loginReply,
  METHOD,
  methodReply,
  methods,
  request,
  requestReply,
} from './socks5-messages.js';

const MAX_CREDENTIAL_BYTES = 255;

const CODE_OF_ERROR: Partial<Record<string, number>> = {
  EPERM: CODE.notAllowed,
  ENETUNREACH: CODE.networkUnreachable,
  EHOSTUNREACH: CODE.hostUnreachable,
  ENOTFOUND: CODE.hostUnreachable,
  ECONNREFUSED: CODE.refused,
  ETIMEDOUT: CODE.timedOut,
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
  const access = await checkAccess(given, {
    checkCredentials,
    hasClientCertificates: false,
    cures: 'credentials',
  });
  return listenLocally<At>(dialer, access, (client) => serveClient(client, socks5, access));
}
