import { isIPv6 } from 'node:net';
import { checkHostAlias, parseDestination } from '../core/address.js';
import { checkString, configError } from '../core/check.js';

export interface Destination {
  username?: string;
  host: string;
  port?: number;
  isUrl: boolean;
}

/** What ssh itself refuses in a user's name. Before 9.6 it did not, and `Match exec` gave it to a shell. */
const SHELL_SYNTAX = /^-|\s-|['`";&<>|(){}]|\\$/;

const COLON_IN_USER = 'Leave that out. If the colon is part of the user, give the user with -l or User';

/** ssh has no `host:port`, so any colon but one before a final number is part of the name, as in `lxc:web`. */
function withAliasInBrackets(text: string): string {
  const [, user = '', host = '', port = ''] = /^(.*@)?(.*?)(:\d*)?$/s.exec(text) ?? [];
  const isAlias = host.includes(':') && !/^\[|:\/\//.test(host) && !isIPv6(host) && !isIPv6(host + port);
  return isAlias ? `${user}[${host}]${port}` : text;
}

/** A hop of ProxyJump as a destination. There a colon in the user cannot start a password. */
export function destinationOfHop(hop: string): string {
  // ssh -G puts brackets around an IPv4 address too.
  const text = hop.replace(/\[([^:\]]*)\]/, '$1');
  const [, user, rest] = /^(.*:.*)@(.*)$/.exec(text) ?? [];
  return user === undefined || text.startsWith('ssh://') ? text : `ssh://${encodeURIComponent(user)}@${rest}`;
}

/** `[user@]host[:port]`, or the same behind `ssh://`. No part of it can be a flag or shell syntax. */
export function parseSshDestination(value: unknown): Destination {
  const text = checkString('the destination', value).trim();
  const inUrl = /^ssh:\/\/([^/]*)\/?$/.exec(text)?.[1];
  const { username, host, port } = parseDestination(
    'the destination',
    inUrl ?? withAliasInBrackets(text),
    checkHostAlias,
    COLON_IN_USER,
  );
  const user = inUrl === undefined || username === undefined ? username : decodeUser(username);
  if (user !== undefined && (SHELL_SYNTAX.test(user) || /\p{Cc}/u.test(user))) {
    throw configError(
      `the user in the destination for ${host} holds a character that ssh does not allow`,
      undefined,
      'destination',
    );
  }
  return { username: user, host, port, isUrl: inUrl !== undefined };
}

function decodeUser(user: string): string {
  try {
    return decodeURIComponent(user);
  } catch (cause) {
    throw configError(
      'the user in the ssh:// destination has a % that starts no escape',
      cause,
      'destination',
    );
  }
}
