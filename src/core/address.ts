import { isIPv6, SocketAddress } from 'node:net';
import { checkInteger, checkObject, checkString, checkTrimmed, optionError, wrongValue } from './check.js';
import { clip } from './text.js';

/** `"db:5432"`, `"[::1]:80"`, or a unix socket if the string starts with `/`. */
export type Address = string | { host: string; port: number } | { path: string };

/** An address, parsed. An IPv6 host has no brackets. */
export type Endpoint = { host: string; port: number } | { path: string };

/** The address that listening at `At` binds. Where that is sure to be TCP, `host` and `port` can be read without a check. */
export type BoundAddress<At> = unknown extends At
  ? Endpoint
  : [At] extends [`/${string}`]
    ? Endpoint
    : [At] extends [number | `${string}:${number}` | { host: string; port: number }]
      ? { host: string; port: number }
      : Endpoint;

/** DNS allows no longer name. */
const MAX_HOST_LENGTH = 255;
const MAX_PATH_LENGTH = 1024;
const MAX_USER_LENGTH = 1024;

/** `user:password@host` is one of the ways to write a bad address. */
export function maskPassword(text: string): string {
  const [colon, at] = [text.indexOf(':'), text.lastIndexOf('@')];
  return colon >= 0 && colon < at ? `${text.slice(0, colon)}:***${text.slice(at)}` : text;
}

function bad(name: string, text: string, problem: string): Error {
  return optionError(name, `"${clip(maskPassword(text), 80)}" ${problem}`);
}

const DNS_NAME = /^[\p{L}\p{N}_][\p{L}\p{M}\p{N}_.+~=-]*$/u;
/** Nothing in it is a flag, a pattern, a step up in a path, or syntax to a shell or to known_hosts. */
const OPAQUE_NAME = /^(?!.*\/\.\.(\/|$))\.?[\p{L}\p{N}_][\p{L}\p{M}\p{N}_.+~=/%#^:-]*$/u;

type CheckHost = (name: string, value: unknown) => string;

function checkHost(name: string, value: unknown, fits: (text: string, bare: string) => boolean): string {
  const text = checkString(name, value);
  if (text.length > MAX_HOST_LENGTH) throw bad(name, text, `is longer than ${MAX_HOST_LENGTH} characters`);
  const bare = text.startsWith('[') && text.endsWith(']') ? text.slice(1, -1) : text;
  if (isIPv6(bare) || fits(text, bare)) return bare;
  throw bad(name, text, 'is not a host name or an IP address');
}

/** A name for DNS, or an IP address. Brackets around IPv6 are dropped. */
export function checkHostname(name: string, value: unknown): string {
  return checkHost(name, value, (text) => DNS_NAME.test(text));
}

/** A target's host, which only the SSH host interprets, such as `svc/db`. A colon would be a misplaced port. */
export function checkTargetHost(name: string, value: unknown): string {
  return checkHost(name, value, (text) => OPAQUE_NAME.test(text) && !text.includes(':'));
}

/** An SSH host whose name is for ssh's configuration, a dialer or a jump host to interpret, such as `[lxc:web]`. */
export function checkHostAlias(name: string, value: unknown): string {
  return checkHost(
    name,
    value,
    (text, bare) => OPAQUE_NAME.test(bare) && bare.includes(':') === (text !== bare),
  );
}

export function checkPort(name: string, value: unknown): number {
  return checkInteger(name, value, 1, 65535);
}

function checkPath(name: string, value: unknown): string {
  const path = checkString(name, value);
  if (path.length > MAX_PATH_LENGTH) throw bad(name, path, `is longer than ${MAX_PATH_LENGTH} characters`);
  if (/\p{Cc}/u.test(path)) throw bad(name, path, 'holds a control character');
  return path;
}

/** Splits `host[:port]`. An IPv6 address without brackets has no port. */
function split(
  name: string,
  text: string,
  minPort: number,
  check: CheckHost,
): { host: string; port?: number } {
  if (text.includes('://')) throw optionError(name, 'is a URL. Give host:port');
  const colon = text.lastIndexOf(':');
  if (colon < 0 || text.endsWith(']') || isIPv6(text)) return { host: check(name, text) };
  const [host, digits] = [text.slice(0, colon), text.slice(colon + 1)];
  const port = /^\d{1,5}$/.test(digits) ? Number(digits) : -1;
  if (port < minPort || port > 65535) throw bad(name, text, `needs a port from ${minPort} to 65535`);
  if (host === '') throw bad(name, text, 'has no host');
  if (isIPv6(host)) throw bad(name, text, 'needs brackets around its IPv6 address, as in [::1]:80');
  return { host: check(name, host), port };
}

/** A path may really end in a space, so only its start is trimmed. */
function parse(name: string, value: unknown, minPort: number, check: CheckHost): Endpoint {
  if (typeof value === 'string') {
    if (value.trimStart().startsWith('/')) return { path: checkPath(name, value.trimStart()) };
    const { host, port } = split(name, checkTrimmed(name, value), minPort, check);
    if (port === undefined) throw bad(name, value, 'has no port. Write host:port, [IPv6]:port or /path');
    return { host, port };
  }
  if (typeof value !== 'object' || value === null) {
    throw wrongValue(name, '"host:port", "/path", { host, port } or { path }', value);
  }
  if ('path' in value) return { path: checkPath(`${name}.path`, checkObject(name, value, ['path']).path) };
  const { host, port } = checkObject(name, value, ['host', 'port']);
  return {
    host: check(`${name}.host`, checkTrimmed(`${name}.host`, host)),
    port: checkInteger(`${name}.port`, port, minPort, 65535),
  };
}

/** An address to connect to. */
export function parseAddress(name: string, value: unknown, check: CheckHost = checkTargetHost): Endpoint {
  return parse(name, value, 1, check);
}

/** An address to listen at. A bare port binds 127.0.0.1, and port 0 takes a free one. */
export function parseListenAddress(name: string, value: unknown): Endpoint {
  if (typeof value === 'number') return { host: '127.0.0.1', port: checkInteger(name, value, 0, 65535) };
  return parse(name, value, 0, checkHostname);
}

/** `[user@]host[:port]`. As in ssh, the last `@` ends the user, whose name may hold one. */
export function parseDestination(
  name: string,
  value: unknown,
  check: CheckHost = checkHostname,
  cure = 'Pass that in auth. If the colon is part of the user, pass that in username',
): { username?: string; host: string; port?: number } {
  const text = checkTrimmed(name, value);
  const at = text.lastIndexOf('@');
  if (at < 0 || text.includes('://')) return split(name, text, 1, check);
  // To guess that it is a user would send a password in the wrong field, and put it in logs.
  if (text.slice(0, at).includes(':')) {
    throw optionError(name, `seems to hold a password. ${cure}`);
  }
  return {
    username: checkUsername(`the user in ${name}`, text.slice(0, at)),
    ...split(name, text.slice(at + 1), 1, check),
  };
}

export function checkUsername(name: string, value: unknown): string {
  const user = checkTrimmed(name, value);
  if (user.length > MAX_USER_LENGTH) throw optionError(name, `is longer than ${MAX_USER_LENGTH} characters`);
  if (/\p{Cc}/u.test(user)) throw optionError(name, 'holds a control character');
  return user;
}

export function bracketed(host: string): string {
  return host.includes(':') ? `[${host}]` : host;
}

export function formatAddress(endpoint: Endpoint): string {
  return 'path' in endpoint ? endpoint.path : `${bracketed(endpoint.host)}:${endpoint.port}`;
}

/** One spelling for each host, so that two can be compared. */
export function canonicalHost(host: string): string {
  if (!host.includes(':') || !isIPv6(host)) return host.toLowerCase().replace(/\.$/, '');
  const [address = '', ...zone] = host.split('%');
  return [new SocketAddress({ address, family: 'ipv6' }).address, ...zone].join('%');
}
