// SSH_ASKPASS: a program that answers prompts in place of a terminal.
import { type ChildProcess, spawn } from 'node:child_process';
import { closeSync, openSync } from 'node:fs';
import { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { ignore } from '../core/callback.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { formatMs, printable } from '../core/text.js';
import { boundedWait } from '../core/time/deadline.js';
import { report } from './output/report.js';

const ANSWER_MS = 120_000;
/** ssh reads no more. */
const MAX_ANSWER_LENGTH = 1023;

/** Each ends a program that has yet to answer. */
const unanswered = new Set<() => void>();
process.on('exit', () => unanswered.forEach((kill) => kill()));

/** The program that ssh would ask. */
export function askpassProgram(hasTerminal: boolean): string | undefined {
  const { SSH_ASKPASS, SSH_ASKPASS_REQUIRE = '', DISPLAY, WAYLAND_DISPLAY } = process.env;
  const rule = SSH_ASKPASS_REQUIRE.toLowerCase();
  const isAllowed = rule !== 'never' && Boolean(DISPLAY || WAYLAND_DISPLAY);
  const isAsked = rule === 'force' || (isAllowed && (rule === 'prefer' || !hasTerminal));
  return (isAsked && SSH_ASKPASS) || undefined;
}

/** A process group can be ended as a whole. Node gives one only with a new session, where no terminal can be asked. */
function mayHaveOwnGroup(): boolean {
  try {
    closeSync(openSync('/dev/tty', 'r'));
    return false;
  } catch {
    return process.platform !== 'win32';
  }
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
      const detached = mayHaveOwnGroup();
      const child = spawn(program, [printable(prompt)], {
        stdio: ['inherit', 'pipe', report.isJson ? 'pipe' : 'inherit'],
        detached,
      });
      child.on('error', (error) => reject(failure(`did not start: ${codeOf(error) ?? messageOf(error)}`)));
      const { pid, stdout } = child;
      if (pid === undefined || !stdout) return ignore;
      logWords(child);
      const kill = (): void => {
        try {
          if (detached) process.kill(-pid, 'SIGKILL');
          else child.kill('SIGKILL');
        } catch {
          // The last of its group has just ended.
        }
      };
      unanswered.add(kill);

      let output = '';
      const finish = (): void => {
        const status = child.exitCode ?? child.signalCode;
        if (status === null || !stdout.readableEnded) return;
        unanswered.delete(kill);
        if (status === 0) resolve(output.replace(/[\r\n].*/s, ''));
        else reject(failure(`ended with ${status}`));
      };
      stdout.setEncoding('utf8').on('data', (text: string) => {
        output = (output + text).slice(0, MAX_ANSWER_LENGTH);
      });
      stdout.on('end', finish);
      child.on('exit', finish);
      return () => {
        if (unanswered.delete(kill)) kill();
        stdout.destroy();
      };
    },
  });
}
