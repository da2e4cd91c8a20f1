// What a person sees of a login: banners, and the questions for passphrases, passwords and codes.
import { statSync } from 'node:fs';
import type { ResolveHostOptions, SshSettings } from '../ssh-config/index.js';
import { report } from './output/report.js';
import type { Ask } from './output/terminal.js';

const REMEMBERED_BANNERS = 32;

/** Each line bears the host's name, so that none can pass for the command's own. */
function linesFrom(host: string, ...texts: (string | undefined)[]): string[] {
  return texts
    .flatMap((text) => text?.split('\n') ?? [])
    .filter((line) => line.trim() !== '')
    .map((line) => `(${host}) ${line.replaceAll('\t', '    ')}`);
}

/** Shows a destination's banners, and does not repeat them at each reconnect. As in ssh, LogLevel ERROR hushes them. */
export function bannerPrinter(settings: SshSettings): (text: string, context: { host: string }) => void {
  const isHushed = settings.get('loglevel')?.[0]?.toLowerCase() === 'error';
  let shown: string[] = [];
  return (text, { host }) => {
    const id = `${host}\n${text}`;
    if (isHushed || shown.includes(id)) return;
    shown = [id, ...shown].slice(0, REMEMBERED_BANNERS);
    for (const line of linesFrom(host, text)) report.info(line);
  };
}

/** A question comes a second time only after a wrong answer, and then says so. */
export function prompts(
  ask: Ask,
  signal: AbortSignal,
  goesToBackground: boolean,
): Pick<ResolveHostOptions, 'askPassphrase' | 'askPrompt'> {
  const askedKeys = new Set<string>();
  const lastPrompts = new WeakMap<AbortSignal, string>();
  return {
    askPassphrase(file) {
      // A file that has been replaced holds another key.
      const key = `${statSync(file, { throwIfNoEntry: false })?.mtimeMs} ${file}`;
      const linesAbove = askedKeys.has(key) ? ['Wrong passphrase. Try again.'] : [];
      askedKeys.add(key);
      const prompt = `Passphrase for ${file} (Enter skips this key): `;
      return ask({ prompt, echo: false, linesAbove }, signal).catch(() => {
        signal.throwIfAborted();
        // Nobody can be asked any more. The key is skipped with a warning, and the others are still tried.
        return '';
      });
    },
    askPrompt({ host, prompt: text, echo, name, instructions, signal: attempt }) {
      if (goesToBackground)
        report.warn(`${host} prompts at login. In the background (-f), a reconnect will fail`);
      const prompt = `(${host}) ${text}`;
      const linesAbove = linesFrom(host, name, instructions);
      if (linesAbove.length === 0 && lastPrompts.get(attempt) === prompt) {
        linesAbove.push('That was not accepted. Try again.');
      }
      lastPrompts.set(attempt, prompt);
      return ask({ prompt, echo, linesAbove }, attempt);
    },
  };
}
