// What a person sees of a login: banners, and the questions for passphrases, passwords and codes.
import { statSync } from 'node:fs';
import { messageOf } from '../core/errors.js';
import type { HostOptions } from '../index.js';
import type { ResolveHostOptions, SshSettings } from '../ssh-config/index.js';
import { SSH_WORDING } from '../ssh-config/options.js';
import { askpassProgram, runAskpass } from './askpass.js';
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

/**
 * Shows a destination's banners, and does not repeat them at each reconnect. As in ssh, LogLevel ERROR hushes them, and
 * nothing hushes a ProxyCommand.
 */
export function bannerPrinter(settings: SshSettings): HostOptions['onBanner'] {
  const isHushed = settings.get('loglevel')?.[0]?.toLowerCase() === 'error';
  let shown: string[] = [];
  return (text, { host, fromCommand }) => {
    if (fromCommand) {
      for (const line of linesFrom(host, text)) report.relay(line, { host });
      return;
    }
    const id = `${host}\n${text}`;
    if (isHushed || shown.includes(id)) return;
    shown = [id, ...shown].slice(0, REMEMBERED_BANNERS);
    for (const line of linesFrom(host, text)) report.info(line);
  };
}

export type Prompts = Pick<ResolveHostOptions, 'askPassphrase' | 'askPrompt'>;

/**
 * Gives the prompts for each reading of the configuration. `ask` is the terminal, if there is one.
 *
 * `resolveHost` never asks one `askPassphrase` about a key twice, which suits a person. A program may have an answer that
 * it lacked before, so each reading asks it anew, unless its latest answer opens the key.
 */
export function promptsByReading(
  ask: Ask | undefined,
  signal: AbortSignal,
  goesToBackground: boolean,
): () => Prompts {
  const program = askpassProgram(ask !== undefined);
  const passphrases = new Map<string, string>();
  if (program !== undefined) return () => askpassPrompts(program, signal, passphrases);
  const prompts = ask ? terminalPrompts(ask, signal, goesToBackground) : {};
  return () => prompts;
}

export function whyNoPrompt(): string {
  return process.env.SSH_ASKPASS
    ? 'there is no terminal, and SSH_ASKPASS is not asked. Set SSH_ASKPASS_REQUIRE=force'
    : 'there is no terminal to ask on. Name a program in SSH_ASKPASS, and set SSH_ASKPASS_REQUIRE=force';
}

/** `latest` has, by file, the program's latest passphrase, which is tried once before it is asked again. */
function askpassPrompts(program: string, signal: AbortSignal, latest: Map<string, string>): Prompts {
  const untried = new Map(latest);
  return {
    async askPassphrase(file) {
      const prompt = `Enter passphrase for key '${file}': `;
      try {
        const answer = untried.get(file) ?? (await runAskpass(program, prompt, signal));
        untried.delete(file);
        if (answer) latest.set(file, answer);
        return answer;
      } catch (error) {
        signal.throwIfAborted();
        report.warn(messageOf(error));
        return '';
      }
    },
    askPrompt(question: Parameters<NonNullable<Prompts['askPrompt']>>[0] & { [SSH_WORDING]?: string }) {
      const { host, name, instructions, signal: attempt } = question;
      for (const line of linesFrom(host, name, instructions)) report.info(line);
      return runAskpass(program, question[SSH_WORDING] ?? '', attempt);
    },
  };
}

/** A question comes a second time only after a wrong answer, and then says so. */
function terminalPrompts(ask: Ask, signal: AbortSignal, goesToBackground: boolean): Prompts {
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
