// What the command's process and its background process share: warnings, SIGUSR1, the last error and the exit code.
import { messageOf, TunnelError } from '../core/errors.js';
import { UsageError } from './args/usage-error.js';
import { report } from './output/report.js';

export const ignoreSignal = (name: NodeJS.Signals): void => report.info(`${name}: ignored`);

/** Runs `main`, prints what it throws, and sets the exit code. It never rejects. */
export async function runProgram(main: () => Promise<number>): Promise<void> {
  // A reader that has gone, such as `head` or a closed log pipe, is no reason to drop the tunnels.
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);

  // Node's own listener prints several lines, even under -q or in the middle of a prompt.
  process.removeAllListeners('warning').on('warning', ({ message, cause }) => {
    // Such a warning repeats the error of a `listener` event, which has its own line.
    if (!(cause instanceof TunnelError)) report.info(`warning: ${message}`);
  });

  // Scripts send this to make autossh reconnect. Node would open a debugger, to every local user.
  process.on('SIGUSR1', ignoreSignal);

  try {
    process.exitCode = await main();
  } catch (error) {
    for (const line of error instanceof UsageError ? error.problems : [messageOf(error)]) report.fatal(line);
    const isUsage =
      error instanceof UsageError || (error instanceof TunnelError && error.reason === 'config');
    process.exitCode = isUsage ? 2 : 1;
  }
}
