import { isUtf8 } from 'node:buffer';
import { ignore } from '../../core/callback.js';
import { TunnelError } from '../../core/errors.js';
import type { Channel } from '../channels/channel.js';
import type { ExecResult } from '../types.js';
import { ByteQueue } from './byte-queue.js';
import type { ExecCommand } from './options.js';
import { RunningCommand } from './running-command.js';

type Name = 'stdout' | 'stderr';

/** Gives all that has come by the stream's end or failure, or by `maxBuffer`, past which it calls `overflow`. */
function collect(
  running: RunningCommand,
  name: Name,
  maxBuffer: number,
  overflow: (name: Name) => void,
): Promise<Buffer> {
  return new Promise((resolve) => {
    const bytes = new ByteQueue();
    const stream = running[name];
    stream.on('close', () => resolve(bytes.takeAll()));
    stream.on('data', (chunk: Buffer) => {
      if (stream.destroyed) return;
      if (bytes.length + chunk.length <= maxBuffer) bytes.push(chunk);
      else overflow(name);
    });
  });
}

/** Runs a command on a session's channel, and gives all of its output. If it fails, its error has what came until then. */
export async function execOn(channel: Channel, command: ExecCommand): Promise<ExecResult<string | Buffer>> {
  const { maxBuffer, signal } = command;
  const running = new RunningCommand(channel, command);
  running.started.then(() => running.stdin.end(command.stdin), ignore);
  let tooLong: TunnelError | undefined;
  const overflow = (name: Name): void => {
    tooLong ??= running.error('overloaded', `the command's ${name} is longer than maxBuffer (${maxBuffer})`);
    running.fail(tooLong);
    running[name].destroy();
  };
  const [stdout, stderr] = await Promise.all([
    collect(running, 'stdout', maxBuffer, overflow),
    collect(running, 'stderr', maxBuffer, overflow),
  ]);
  let exit: Pick<ExecResult, 'exitCode' | 'signal'> = { exitCode: null, signal: null };
  try {
    exit = await running.exited;
    const failure = tooLong ?? running.stdout.errored ?? running.stderr.errored;
    if (failure) throw failure;
    // stderr is for people to read, so a stray byte in it does not fail a command that has run.
    if (command.encoding === undefined && !isUtf8(stdout)) {
      const message = `the command's stdout is not UTF-8. Pass encoding: 'buffer', or 'utf8' to replace the bad bytes`;
      throw running.error('config', message, { option: 'encoding' });
    }
  } catch (error) {
    // The reason of a signal is the caller's, and other calls may share it.
    if (!(error instanceof TunnelError) || error === signal?.reason) throw error;
    // Not enumerable, so that a logger copies neither megabytes nor a secret.
    const hidden = { writable: true, configurable: true };
    const output = { stdout: { ...hidden, value: stdout }, stderr: { ...hidden, value: stderr } };
    throw Object.defineProperties(Object.assign(error, exit), output);
  }
  if (command.encoding === 'buffer') return { stdout, stderr, ...exit };
  return { stdout: stdout.toString(), stderr: stderr.toString(), ...exit };
}
