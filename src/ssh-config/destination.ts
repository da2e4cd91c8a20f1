import { parseDestination } from '../core/address.js';
import { checkString, configError } from '../core/check.js';

export interface Destination {
  username?: string;
  host: string;
  port?: number;
  isUrl: boolean;
}

/** What ssh itself refuses in a user's name. Before 9.6 it did not, and `Match exec` gave it to a shell. */
const SHELL_SYNTAX = /^-|\s-|['`";&<>|(){}]|\\$/;

/** `[user@]host[:port]`, or the same behind `ssh://`. No part of it can be a flag or shell syntax. */
export function parseSshDestination(value: unknown): Destination {
  const text = checkString('the destination', value).trim();
  const inUrl = /^ssh:\/\/([^/]*)\/?$/.exec(text)?.[1];
  const { username, host, port } = parseDestination('the destination', inUrl ?? text);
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
