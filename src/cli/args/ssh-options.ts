// Which of ssh's -o options the command obeys, ignores or refuses. One that it does not know is refused.
import { supportOf } from '../../ssh-config/keywords.js';
import { UsageError } from './usage-error.js';

export interface SshOption {
  /** In lower case. */
  keyword: string;
  /** As written, with any quotes. */
  value: string;
}

/** Older names. The last two are Debian's. */
const ALIASES = new Map([
  ['challengeresponseauthentication', 'kbdinteractiveauthentication'],
  ['protocolkeepalives', 'serveraliveinterval'],
  ['setuptimeout', 'serveraliveinterval'],
]);

/** Gives the option to obey, the name of one to warn of, or nothing if tunnelpool behaves that way in any case. */
export function parseSshOption(text: string): SshOption | { ignored: string } | undefined {
  const [, name = '', value = ''] = /^\s*(\w+)(?:\s*=\s*|\s+)(\S.*?)\s*$/.exec(text) ?? [];
  if (name === '') throw new UsageError(`-o ${text}: expected Key=Value`);
  const keyword = ALIASES.get(name.toLowerCase()) ?? name.toLowerCase();
  const support = supportOf(keyword);
  if (!support) throw new UsageError(`-o ${name} is not supported: is it spelt as in ssh_config(5)?`);
  if (support === 'obeyed' || support === 'through-ssh') return { keyword, value };
  if (support === 'served' || /^"?(no|false|none)"?$/i.test(value)) return undefined;
  if (support === 'harmless') return { ignored: `-o ${name}` };
  throw new UsageError(`-o ${name}=${value} is not supported: ${support.lacking}`);
}

/** A value as one word of ssh's configuration. */
export function quote(value: string): string {
  return /^[\w@.,:/+^~-]+$/.test(value) ? value : `"${value.replace(/["\\]/g, '\\$&')}"`;
}

/** The words of a value, without their quotes. */
export function unquote(value: string): string[] {
  return Array.from(value.matchAll(/(?:\\.|"(?:\\.|[^"])*"|'[^']*'|\S)+/g), ([word]) =>
    word.replace(
      /\\(["'\\ ])|"((?:\\.|[^"])*)"|'([^']*)'/g,
      (_, escaped?: string, double?: string, single?: string) =>
        escaped ?? double?.replace(/\\(["'\\])/g, '$1') ?? single ?? '',
    ),
  );
}
