// -f, in the process that stays. Its stderr is the log file, or nothing.
import { TunnelError } from '../../core/errors.js';
import { boundedWait } from '../../core/time/deadline.js';
import { parseArguments } from '../args/arguments.js';
import { report } from '../output/report.js';
import type { Ask } from '../output/terminal.js';
import { runProgram } from '../program.js';
import { run } from '../run.js';
import type { Answer, DaemonMessage } from './launch.js';

// The first argument says whether the launcher can prompt.
const [mode, ...argv] = process.argv.slice(2);
const waiting = new Map<number, (text: string) => void>();
const detached = new AbortController();
let lastId = 0;

function tell(message: DaemonMessage): void {
  // The callback takes the error of a launcher that has gone.
  if (!detached.signal.aborted) process.send?.(message, () => undefined);
}

const askThroughLauncher: Ask = (question, wanted) =>
  boundedWait({
    signal: AbortSignal.any([wanted, detached.signal]),
    start(resolve) {
      const id = ++lastId;
      waiting.set(id, resolve);
      tell({ type: 'ask', id, question });
      return () => {
        waiting.delete(id);
        tell({ type: 'withdraw', id });
      };
    },
  });

function detach(): void {
  report.info(`going to the background, as process ${process.pid}`);
  tell({ type: 'started' });
  // The log quotes no other kind of error from a prompt.
  detached.abort(new TunnelError('auth', 'tunnelpool runs in the background (-f), and cannot prompt'));
}

/** Nobody would know of this process if its launcher were killed before it had started. */
function stopIfAbandoned(): void {
  if (!detached.signal.aborted) process.kill(process.pid, 'SIGTERM');
}

process.on('message', ([id, text]: Answer) => waiting.get(id)?.(text)).on('disconnect', stopIfAbandoned);
if (!process.connected) stopIfAbandoned();
report.copy = (line) => tell({ type: 'log', line });

void runProgram(() =>
  run(parseArguments(argv), mode === '--attended' ? askThroughLauncher : undefined, detach),
).then(() => {
  if (process.exitCode !== 0) tell({ type: 'failed' });
  process.off('disconnect', stopIfAbandoned).channel?.unref();
});
