import { isUtf8 } from 'node:buffer';
import { ignore } from '../../core/callback.js';
import type { Channel } from '../channels/channel.js';
import type { ExecResult } from '../types.js';
import { ByteQueue } from './byte-queue.js';
import type { ExecCommand } from './options.js';
import { RunningCommand } from './running-command.js';

/** It stays pending if the command is cut, which `exited` reports. */
function collect(running: RunningCommand, name: 'stdout' | 'stderr', maxBuffer: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const bytes = new ByteQueue();
    const stream = running[name];
    stream.on('end', () => resolve(bytes.takeAll()));
    stream.on('data', (chunk: Buffer) => {
      if (bytes.length + chunk.length <= maxBuffer) {
        bytes.push(chunk);
        return;
      }
      const error = running.error(
        'overloaded',
        `the command's ${name} is longer than maxBuffer (${maxBuffer})`,
      );
      reject(error);
      running.fail(error);
      stream.destroy();
    });
  });
}

/** Runs a command on a session's channel, and gives all of its output. */
export async function execOn(channel: Channel, command: ExecCommand): Promise<ExecResult<string | Buffer>> {
  const running = new RunningCommand(channel, command);
  running.started.then(() => running.stdin.end(command.stdin), ignore);
  const [exit, stdout, stderr] = await Promise.all([
    running.exited,
    collect(running, 'stdout', command.maxBuffer),
    collect(running, 'stderr', command.maxBuffer),
  ]);
  if (command.encoding === 'buffer') return { stdout, stderr, ...exit };
  // stderr is for people to read, so a stray byte in it does not fail a command that has run.
  if (command.encoding === undefined && !isUtf8(stdout)) {
    const message = `the command's stdout is not UTF-8. Pass encoding: 'buffer', or 'utf8' to replace the bad bytes`;
    throw Object.assign(running.error('config', message, { option: 'encoding' }), {
      stdout,
      stderr,
      ...exit,
    });
  }
  return { stdout: stdout.toString(), stderr: stderr.toString(), ...exit };
}
