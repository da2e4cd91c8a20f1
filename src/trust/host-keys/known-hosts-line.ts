// One line of a known_hosts file, as sshd(8) describes it.
import { createHmac, randomBytes } from 'node:crypto';
import { isIPv6 } from 'node:net';
import { canonicalHost } from '../../core/address.js';
import { decodeBareKey, isCertificateType } from '../keys/certificate.js';
import { keyTypeOf } from '../keys/public-key.js';
import { nameIn } from '../keys/signature.js';
import { withoutEncodingMarks } from '../keys/pasted-text.js';

/** A longer line counts as junk. */
const MAX_LINE_LENGTH = 1024 * 1024;

export interface Entry {
  line: number;
  marker: '@revoked' | '@cert-authority' | undefined;
  /** A hashed name, or a list of patterns in lower case. */
  hosts: string;
  type: string;
  /** Not yet checked: few of a file's lines are ever needed. */
  base64: string;
}

/** Nothing for a comment, or for junk, which ssh skips too. */
export function parseLine(text: string, line: number): Entry | undefined {
  if (text.length > MAX_LINE_LENGTH) return undefined;
  const words = withoutEncodingMarks(text).trim().split(/\s+/, 4);
  const marker = (['@revoked', '@cert-authority'] as const).find((each) => each === words[0]);
  const [hosts, type, base64] = marker ? words.slice(1) : words;
  if (!hosts || !type || !base64 || /^[#@]/.test(hosts)) return undefined;
  // As in ssh, a certificate after a marker stands for the key in it. Only an RSA key has several forms.
  const needsDecoding = isCertificateType(type) ? marker !== undefined : keyTypeOf(type) === 'ssh-rsa';
  const key = needsDecoding ? decodeBareKey(type, base64) : undefined;
  return {
    line,
    marker,
    hosts: hosts.startsWith('|') ? hosts : hosts.toLowerCase(),
    type: key ? nameIn(key) : keyTypeOf(type),
    base64: key?.toString('base64') ?? base64,
  };
}

/** The name under which ssh files a host. It keeps a final dot. */
export function recordName(hostname: string, port: number): string {
  const host = isIPv6(hostname) ? canonicalHost(hostname) : hostname.toLowerCase();
  return port === 22 ? host : `[${host}]:${port}`;
}

/** The names of an entry that lists them outright, with no hash, wildcard or negation. */
export function literalNames(entry: Entry): string[] | undefined {
  return /^\||[*?!]/.test(entry.hosts) ? undefined : entry.hosts.split(',');
}

/** Not a RegExp, which a pattern with many stars would keep busy for ever. */
export function matchesPattern(name: string, pattern: string): boolean {
  let [at, patternAt, star, starAt] = [0, 0, -1, 0];
  while (at < name.length) {
    const wanted = pattern[patternAt];
    if (wanted === '*') [star, starAt] = [patternAt++, at];
    else if (wanted === '?' || wanted === name[at]) [at, patternAt] = [at + 1, patternAt + 1];
    else if (star >= 0) [at, patternAt] = [++starAt, star + 1];
    else return false;
  }
  while (pattern[patternAt] === '*') patternAt++;
  return patternAt === pattern.length;
}

/** The name as HashKnownHosts writes it. */
export function hashedName(name: string): string {
  const salt = randomBytes(20);
  return `|1|${salt.toString('base64')}|${createHmac('sha1', salt).update(name).digest('base64')}`;
}

export function covers({ hosts }: Entry, name: string): boolean {
  if (hosts.startsWith('|')) {
    const [, version, salt = '', hash, rest] = hosts.split('|');
    if (version !== '1' || salt.length !== 28 || rest !== undefined) return false;
    return createHmac('sha1', Buffer.from(salt, 'base64')).update(name).digest('base64') === hash;
  }
  const matching = hosts.split(',').filter((pattern) => matchesPattern(name, pattern.replace(/^!/, '')));
  return matching.length > 0 && !matching.some((pattern) => pattern.startsWith('!'));
}
