// ssh -G prints most values as they were written, so their ~, %h and ${NAME} are ours to expand.
import { createHash } from 'node:crypto';
import { hostname, userInfo } from 'node:os';
import { configError } from '../core/check.js';
import { clip } from '../core/text.js';
import { homeFolder, programData } from '../core/ssh-folder.js';
import { valueOf, type SshSettings } from './ssh-settings.js';

/** Where `withConnectionHash` keeps its answer. No keyword looks like it. */
const HASH = '%C';
/** No shell reads anything into these. A backslash before a letter or digit, as in DOMAIN\user, is no syntax either. */
const PLAIN_WORD = /^[\p{L}\p{N}_:.](?:[\p{L}\p{M}\p{N}_.:@%+~=/#^-]|\\(?=[\p{L}\p{N}_]))*$/u;
/** cmd.exe drops a ^, and replaces %NAME% with that variable. The zone of an IPv6 address has no second %. */
const CMD_SYNTAX = /\^|%.*%/;

function isPlainWord(word: string): boolean {
  return PLAIN_WORD.test(word) && !(process.platform === 'win32' && CMD_SYNTAX.test(word));
}

/** ssh takes the home from the account, not from $HOME. A container's user may have no account. */
function account(): { username: string; homedir: string } {
  try {
    return userInfo();
  } catch {
    return { username: process.env.USER ?? '', homedir: homeFolder() };
  }
}

function hostTokens(settings: SshSettings): Record<string, string> {
  const text = (keyword: string): string => settings.get(keyword)?.[0] ?? '';
  return {
    h: text('hostname'),
    k: valueOf(settings, 'hostkeyalias') ?? text('host'),
    n: text('host'),
    p: text('port'),
    r: text('user'),
  };
}

/** Newer versions of ssh put the jump host into %C and older ones do not, so the installed one is asked. */
export async function withConnectionHash(
  settings: SshSettings,
  readWith: (option: string) => Promise<SshSettings>,
): Promise<SshSettings> {
  const paths = ['identityfile', 'certificatefile'].flatMap((keyword) => settings.get(keyword) ?? []);
  if (valueOf(settings, 'proxyjump') === undefined || !paths.some((path) => path.includes(HASH)))
    return settings;
  const hash = valueOf(await readWith(`ControlPath=${HASH}`), 'controlpath') ?? '';
  return /^[\da-f]{40}$/.test(hash) ? new Map([...settings, [HASH, [hash]]]) : settings;
}

/** The last hop, without its user and port. */
function jumpHostOf(settings: SshSettings): string {
  const hop = valueOf(settings, 'proxyjump')?.split(/[,@]/).at(-1) ?? '';
  return /^\[(.*)\]/.exec(hop)?.[1] ?? hop.replace(/:\d+$/, '');
}

function pathTokens(settings: SshSettings): Record<string, string> {
  const tokens = hostTokens(settings);
  const { username, homedir: home } = account();
  const local = hostname();
  const jump = jumpHostOf(settings);
  return {
    ...tokens,
    C:
      valueOf(settings, HASH) ??
      createHash('sha1').update([local, tokens.h, tokens.p, tokens.r, jump].join('')).digest('hex'),
    d: home,
    i: String(process.getuid?.() ?? ''),
    j: jump,
    L: local.replace(/\..*/, ''),
    l: local,
    u: username,
  };
}

function lookUp(keyword: string, tokens: Record<string, string>, letter: string): string {
  const value = letter === '%' ? '%' : tokens[letter];
  if (value === undefined) throw configError(`${keyword} has the unknown token %${letter}. Write %% for a %`);
  return value;
}

export function expandHome(path: string): string {
  // Windows' ssh prints the system's folder so.
  if (!path.startsWith('~')) return path.replace(/^__PROGRAMDATA__/, programData);
  const { username, homedir: home } = account();
  return path.replace(/^~([^/]*)/, (whole, user: string) =>
    user === '' || user === username ? home : whole,
  );
}

export function expandPath(keyword: string, path: string, settings: SshSettings): string {
  const tokens = pathTokens(settings);
  return expandHome(path).replace(/%(.?)|\$\{([^}]*)\}/g, (_, letter: string | undefined, name: string) => {
    if (letter !== undefined) return lookUp(keyword, tokens, letter);
    const value = process.env[name];
    if (value === undefined) throw configError(`${keyword} uses \${${name}}, which is not set`);
    return value;
  });
}

/** A value goes in as it is, as in ssh. One that a shell could read as syntax is refused. */
export function expandCommand(keyword: string, command: string, tokens: Record<string, string>): string {
  return command.replace(/%(.?)/g, (token, letter: string, at: number) => {
    const value = lookUp(keyword, tokens, letter);
    const isQuoted = /^(''|"")$/.test(command.charAt(at - 1) + command.charAt(at + token.length));
    const words = isQuoted ? value.split(' ') : [value];
    if (letter === '%' || words.every(isPlainWord)) return value;
    throw configError(`%${letter} in ${keyword} would be "${clip(value, 80)}", which is not a plain word`);
  });
}

export function expandProxy(
  keyword: string,
  text: string,
  settings: SshSettings,
  more?: { h: string },
): string {
  return expandCommand(keyword, text, { ...hostTokens(settings), ...more });
}
