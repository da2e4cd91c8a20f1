// ssh -G prints most values as they were written, so their ~, %h and ${NAME} are ours to expand.
import { createHash } from 'node:crypto';
import { homedir, hostname, userInfo } from 'node:os';
import { configError } from '../core/check.js';
import { clip } from '../core/text.js';
import { valueOf, type SshSettings } from './ssh-settings.js';

/** ssh takes the home from the account, not from $HOME. A container's user may have no account. */
function account(): { username: string; homedir: string } {
  try {
    return userInfo();
  } catch {
    return { username: process.env.USER ?? '', homedir: homedir() };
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

function pathTokens(settings: SshSettings): Record<string, string> {
  const tokens = hostTokens(settings);
  const { username, homedir: home } = account();
  const local = hostname();
  const jump = valueOf(settings, 'proxyjump') ?? '';
  return {
    ...tokens,
    C: createHash('sha1').update([local, tokens.h, tokens.p, tokens.r].join('')).digest('hex'),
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
  if (!path.startsWith('~')) return path;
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

/** The right quoting depends on where a token stands, so a value that would need any is refused. */
export function expandCommand(keyword: string, command: string, tokens: Record<string, string>): string {
  return command.replace(/%(.?)/g, (_, letter: string) => {
    const value = lookUp(keyword, tokens, letter);
    if (letter === '%' || /^[\p{L}\p{N}_:][\p{L}\p{M}\p{N}_.:@%+~=-]*$/u.test(value)) return value;
    throw configError(`%${letter} in ${keyword} would be "${clip(value, 80)}", which is not a plain word`);
  });
}

export function expandProxy(keyword: string, text: string, settings: SshSettings): string {
  return expandCommand(keyword, text, hostTokens(settings));
}
