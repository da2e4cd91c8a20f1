// SSH_ASKPASS: a program that answers prompts in place of a terminal.
import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { ignore } from '../core/callback.js';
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

/** Gives the first line that the program prints. A prompt starts with our own words, so it is never a flag. */
export function runAskpass(program: string, prompt: string, signal: AbortSignal): Promise<string> {
  const failure = (problem: string): Error => new TunnelError('auth', `SSH_ASKPASS (${program}) ${problem}`);
  return boundedWait({
    signal,
    defaultMs: ANSWER_MS,
    late: (ms) => failure(`gave no answer within ${formatMs(ms)}`),
    start(resolve, reject) {
      const stderr = report.isJson ? 'pipe' : 'inherit';
      const child = spawn(program, [printable(prompt)], { stdio: ['inherit', 'pipe', stderr] });
      child.on('error', (error) => reject(failure(`did not start: ${codeOf(error) ?? messageOf(error)}`)));
      if (child.pid === undefined) return ignore;
      if (child.stderr)
        createInterface(child.stderr).on('line', (line) => report.info(`(SSH_ASKPASS) ${line}`));
      let output = '';
      child.stdout?.setEncoding('utf8').on('data', (text: string) => {
        output = (output + text).slice(0, MAX_ANSWER_LENGTH);
      });
      child.on('close', (code, killedBy) => {
        if (code === 0) resolve(output.replace(/[\r\n].*/s, ''));
        else reject(failure(`ended with ${code ?? killedBy}`));
      });
      return () => {
        child.kill('SIGKILL');
        child.stdout?.destroy();
        child.stderr?.destroy();
      };
    },
  });
}
