// -f, in the process that the user started. Node cannot fork, so a second process does all the work, and this one
// shows its log and its prompts until it has started or failed.
import { fork } from 'node:child_process';
import { isatty } from 'node:tty';
import { report } from '../output/report.js';
import { type Question, terminal } from '../output/terminal.js';
import { ignoreSignal } from '../program.js';

/** What the two processes tell each other. Secrets travel only here, over a private socket pair. */
export type DaemonMessage =
  | { type: 'log'; line: string }
  | { type: 'ask'; id: number; question: Question }
  | { type: 'withdraw'; id: number }
  | { type: 'started' }
  /** It has logged why, and is about to exit. */
  | { type: 'failed' };
export type Answer = [id: number, text: string];

/** Gives the exit code. Unless that is 0, no process is left running. */
export function launch(argv: string[], logFile: number | undefined): Promise<number> {
  const ask = terminal();
  // It holds none of our streams, so a caller that reads them to their end is not kept waiting.
  const daemon = fork(new URL('daemon.js', import.meta.url), [ask ? '--attended' : '--unattended', ...argv], {
    detached: true,
    stdio: ['ignore', 'ignore', logFile ?? 'ignore', 'ipc'],
  });
  const questions = new Map<number, AbortController>();
  let interruption: NodeJS.Signals | undefined;
  let hasSaidWhy = false;

  for (const name of ['SIGINT', 'SIGTERM'] as const) {
    process.on(name, () => {
      interruption = name;
      daemon.kill(name);
    });
  }
  // As without -f, only a terminal's hangup stops the start.
  if (!isatty(2)) process.on('SIGHUP', ignoreSignal);

  return new Promise<number>((resolve, reject) => {
    daemon.on('message', (message: DaemonMessage) => {
      if (message.type === 'log') report.write(message.line);
      else if (message.type === 'failed') hasSaidWhy = true;
      else if (message.type === 'withdraw') questions.get(message.id)?.abort();
      else if (message.type === 'ask') {
        const { id, question } = message;
        const wanted = new AbortController();
        questions.set(id, wanted);
        const answer = (text: string): unknown => daemon.send([id, text] satisfies Answer, () => undefined);
        ask?.(question, wanted.signal).then(answer, () => answer(''));
      } else if (!interruption) {
        if (daemon.connected) daemon.disconnect();
        daemon.unref();
        resolve(0);
      }
    });
    daemon.on('error', (cause) => {
      reject(new Error(`cannot start the background process: ${cause.message}`, { cause }));
    });
    daemon.on('close', (code, signal) => {
      const how = interruption ?? signal ?? `exit code ${code}`;
      if (hasSaidWhy) resolve(code ?? 1);
      else reject(new Error(`stopped before it went to the background (${how})`));
    });
  }).finally(() => questions.forEach((question) => question.abort()));
}
