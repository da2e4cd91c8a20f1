// SSH_ASKPASS: a program that answers prompts in place of a terminal.
import type { ChildProcess } from 'node:child_process';
import { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { ignore } from '../core/callback.js';
import { finalStatusOf, spawnForAnswer } from '../core/child-process.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { formatMs, printable } from '../core/text.js';
import { boundedWait } from '../core/time/deadline.js';
import { report } from './output/report.js';

const ANSWER_MS = 120_000;
/** ssh reads no more. */
const MAX_ANSWER_LENGTH = 1023;

/** The program that ssh would ask. */
export function askpassProgram(hasTerminal: boolean): string | undefined {
  const { SSH_ASKPASS, SSH_ASKPASS_REQUIRE = '', DISPLAY, WAYLAND_DISPLAY } = process.env;
  const rule = SSH_ASKPASS_REQUIRE.toLowerCase();
  const isAllowed = rule !== 'never' && Boolean(DISPLAY || WAYLAND_DISPLAY);
  const isAsked = rule === 'force' || (isAllowed && (rule === 'prefer' || !hasTerminal));
  return (isAsked && SSH_ASKPASS) || undefined;
}

/** A daemon that the program starts, such as gpg-agent, may hold its stderr for ever, so nothing waits for the end. */
function logWords({ stderr }: ChildProcess): void {
  if (!(stderr instanceof Socket)) return;
  createInterface(stderr.unref())
    .on('line', (line) => report.relay(`(SSH_ASKPASS) ${line}`))
    .on('error', ignore);
}

/** Gives the first line that the program prints. A prompt starts with our own words, so it is never a flag. */
export function runAskpass(program: string, prompt: string, signal: AbortSignal): Promise<string> {
  const failure = (problem: string): Error => new TunnelError('auth', `SSH_ASKPASS (${program}) ${problem}`);
  return boundedWait({
    signal,
    defaultMs: ANSWER_MS,
    late: (ms) => failure(`gave no answer within ${formatMs(ms)}`),
    start(resolve, reject) {
      const { child, stop } = spawnForAnswer(program, [printable(prompt)], {
        stdio: ['inherit', 'pipe', report.isJson ? 'pipe' : 'inherit'],
      });
      child.on('error', (error) => reject(failure(`did not start: ${codeOf(error) ?? messageOf(error)}`)));
      const { pid, stdout } = child;
      if (pid === undefined || !stdout) return stop;
      logWords(child);

      let output = '';
      const finish = (): void => {
        const status = finalStatusOf(child);
        if (status === 0) resolve(output.replace(/[\r\n].*/s, ''));
        else if (status !== undefined) reject(failure(`ended with ${status}`));
      };
      stdout.setEncoding('utf8').on('data', (text: string) => {
        output = (output + text).slice(0, MAX_ANSWER_LENGTH);
      });
      stdout.on('end', finish);
      child.on('exit', finish);
      return stop;
    },
  });
}
