// Who may use a proxy, and for which targets.
import { createHash, timingSafeEqual } from 'node:crypto';
import { isIP } from 'node:net';
import { canonicalHost, formatAddress } from '../core/address.js';
import { runCallback } from '../core/callback.js';
import {
  checkBoolean,
  checkFunction,
  checkObject,
  checkString,
  configError,
  optional,
} from '../core/check.js';
import { canonicalAddress } from '../core/ip-address.js';
import { type LocalAddress, resolveListen } from './bind.js';
import { checkOnError, type OnError } from './client-errors.js';
import type { ForwardOptions } from './forward.js';

export interface Target {
  host: string;
  port: number;
}

export interface Credentials {
  username: string;
  password: string;
}

export interface ProxyOptions extends Omit<ForwardOptions, 'to'> {
  /** What every client must present. */
  credentials?: Credentials;
  /** Anything but `true` refuses the target. A name comes in lower case, and is not resolved. */
  allow?: (to: Target) => boolean;
  /** Lets a proxy off loopback serve anyone who can reach it. */
  insecureOpenProxy?: boolean;
}

export const PROXY_OPTIONS = ['listen', 'credentials', 'allow', 'insecureOpenProxy', 'onError'] as const;

export interface Access {
  /** Absent where clients need not log in. */
  admits?: (username: Buffer, password: Buffer) => boolean;
  allows: (to: Target) => boolean;
}

/** Text that is no IP address is not. */
export function isLoopback(ip: string): boolean {
  return isIP(ip) !== 0 && /^(127\.|::1$)/.test(canonicalAddress(ip));
}

function checkCredentials(name: string, value: unknown): Credentials {
  const { username, password } = checkObject(name, value, ['username', 'password']);
  return {
    username: checkString(`${name}.username`, username),
    password: checkString(`${name}.password`, password),
  };
}

/** Digests have one length, so the time that a comparison takes tells nothing. */
function digest(username: Buffer | string, password: Buffer | string): Buffer {
  return Buffer.concat([username, password].map((part) => createHash('sha256').update(part).digest()));
}

function admitting(credentials: Credentials): Access['admits'] {
  const expected = digest(credentials.username, credentials.password);
  return (username, password) => timingSafeEqual(digest(username, password), expected);
}

export function allowing(allow: (to: Target) => unknown): Access['allows'] {
  return ({ host, port }) => {
    let verdict: unknown;
    runCallback('allow', () => (verdict = allow({ host: canonicalHost(host), port })));
    return verdict === true;
  };
}

/** `cures` names the ways to close an open proxy. It is not given if clients need a certificate. */
export async function checkAccess(
  given: Partial<Record<(typeof PROXY_OPTIONS)[number], unknown>>,
  checkFit: (credentials: Credentials) => void,
  cures: string | undefined,
): Promise<Access & { at: LocalAddress; onError: OnError }> {
  const credentials = optional('credentials', given.credentials, checkCredentials);
  if (credentials) checkFit(credentials);
  const allow = optional('allow', given.allow, checkFunction);
  const open = optional('insecureOpenProxy', given.insecureOpenProxy, checkBoolean);
  const onError = checkOnError(given.onError);

  const at = await resolveListen(given.listen);
  if ('ips' in at && !at.ips.every(isLoopback) && !credentials && cures && !open) {
    throw configError(
      `a proxy on ${formatAddress(at)} would let anyone who can reach it use your tunnels. ` +
        `Listen on loopback, give ${cures}, or set insecureOpenProxy`,
      Object.assign(new Error('the proxy would be open'), { code: 'ERR_OPEN_PROXY' }),
      'listen',
    );
  }
  return {
    at,
    onError,
    admits: credentials && admitting(credentials),
    allows: allowing(allow ?? (() => true)),
  };
}
