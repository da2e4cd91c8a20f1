// The bytes of an HTTP CONNECT request (RFC 9110, 9.3.6) and of its answers.
import { parseAddress } from '../core/address.js';
import { messageOf } from '../core/errors.js';
import { printable } from '../core/text.js';
import type { Target } from './access.js';
import { Refusal, type Message } from './greeting.js';

export const MAX_HEAD_BYTES = 16 * 1024;

export type Status = 400 | 403 | 407 | 502 | 503 | 504;

export interface ConnectRequest {
  to: Target;
  /** From `Proxy-Authorization: Basic`. */
  login?: { username: Buffer; password: Buffer };
}

/** No header and no body: kube-apiserver gives up on a proxy that sends anything along with this. */
export const ESTABLISHED = Buffer.from('HTTP/1.1 200 Connection established\r\n\r\n');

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
    to = parseAddress('the target', Buffer.from(authority, 'latin1').toString());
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
