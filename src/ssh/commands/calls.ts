import type { CallerLimits } from '../../core/time/deadline.js';
import { execOn } from './exec.js';
import { checkExec, checkSpawn, type Command } from './options.js';
import { RunningCommand } from './running-command.js';
import type { ExecResult, Remote, RemoteCommand } from '../types.js';
import type { Channel } from '../channels/channel.js';

/** Opens a session's channel on some tunnel. `use` gets it in the instant in which it opens. */
export type OpenSession = <T>(limits: CallerLimits, use: (channel: Channel) => T) => Promise<T>;

async function spawnOn(channel: Channel, command: Command): Promise<RemoteCommand> {
  const running = new RunningCommand(channel, command);
  await running.started;
  const { stdin, stdout, stderr, exited } = running;
  return { stdin, stdout, stderr, exited, kill: (signal) => running.kill(signal) };
}

/** The calls of a `Remote` that run commands. */
export function commandCalls(open: OpenSession): Pick<Remote, 'exec' | 'spawn'> {
  const exec = async (line: unknown, options: unknown): Promise<ExecResult<string | Buffer>> => {
    const command = checkExec(line, options);
    return open(command, (channel) => execOn(channel, command));
  };
  return {
    exec: exec as Remote['exec'],
    async spawn(line, options) {
      const command = checkSpawn(line, options);
      return open(command, (channel) => spawnOn(channel, command));
    },
  };
}
