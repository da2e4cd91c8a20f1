import { createInterface } from 'node:readline/promises';
import { Writable } from 'node:stream';
import { isatty } from 'node:tty';
import { TunnelError } from '../../core/errors.js';
import { printable } from '../../core/text.js';
import { report } from './report.js';

export interface Question {
  prompt: string;
  echo: boolean;
  linesAbove: string[];
}

export type Ask = (question: Question, signal: AbortSignal) => Promise<string>;

let lastTurn: Promise<unknown> = Promise.resolve();

/** Asks one question at a time, however many destinations have one. */
const ask: Ask = (question, signal) => {
  const answer = lastTurn.then(() => askNow(question, signal));
  lastTurn = answer.catch(() => undefined);
  return answer;
};

/** The way to ask, if a person can both see a prompt and answer it. */
export function terminal(): Ask | undefined {
  return isatty(0) && (isatty(2) || isatty(1)) ? ask : undefined;
}

async function askNow({ prompt: text, echo, linesAbove }: Question, signal: AbortSignal): Promise<string> {
  signal.throwIfAborted();
  if (!isatty(0)) throw new TunnelError('auth', 'the terminal has closed, and nobody can be asked');
  const prompt = printable(text.replace(/\r?\n/g, ' '));
  const screen = isatty(2) ? process.stderr : process.stdout;
  const nowhere = new Writable({ write: (_chunk, _encoding, done) => done() });
  // The terminal stops echoing here, before the prompt invites anyone to type.
  const lines = createInterface({ input: process.stdin, output: echo ? screen : nowhere, terminal: true });
  const release = report.hold();
  // In raw mode Ctrl-C is only a character.
  lines.on('SIGINT', () => process.kill(process.pid, 'SIGINT'));
  for (const line of linesAbove) screen.write(`${printable(line)}\n`);
  if (!echo) screen.write(prompt);
  try {
    return await new Promise<string>((resolve, reject) => {
      lines.on('close', () => resolve(''));
      lines.question(prompt, { signal }).then(resolve, (error: unknown) => {
        if (signal.aborted) reject(signal.reason as unknown);
        // Ctrl-D, which later versions of Node report as an abort.
        else if (error instanceof Error && error.name === 'AbortError') resolve('');
        else reject(error);
      });
    });
  } finally {
    lines.close();
    if (!echo) screen.write('\n');
    release();
  }
}
