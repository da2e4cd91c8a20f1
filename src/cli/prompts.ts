// The questions of a login: passphrases, passwords and codes.
import { statSync } from 'node:fs';
import type { ResolveHostOptions } from '../ssh-config/index.js';
import { linesFrom } from './output/host-text.js';
import { report } from './output/report.js';
import type { Ask } from './output/terminal.js';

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
