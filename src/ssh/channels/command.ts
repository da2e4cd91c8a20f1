import { ignore } from '../../core/callback.js';
import {
  checkInteger,
  checkMs,
  checkObject,
  checkSignal,
  checkString,
  configError,
  optional,
  wrongValue,
} from '../../core/check.js';
import { afterRunTime } from '../../core/time/clock.js';
import { boundedWait, type CallerLimits } from '../../core/time/deadline.js';
import { hostError, type Reason, restate, type TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import { type Channel, NO_SINK } from './channel.js';
import type { ExecResult, Remote } from '../types.js';

/** It travels in one packet, and a host may hang up on a larger one. */
const MAX_COMMAND_BYTES = 32_000;
/** Output becomes a string, and V8 holds none much longer. */
const MAX_BUFFER_BYTES = 500 * 1024 * 1024;

export interface Command extends CallerLimits {
  line: string;
  stdin: Buffer;
  maxBuffer: number;
  /** When it was asked for. `timeoutMs` counts from here. */
  askedAt: number;
}

export function checkCommand(command: unknown, options: unknown): Command {
  const given = checkObject('the options of exec', options, ['stdin', 'signal', 'timeoutMs', 'maxBuffer']);
  const line = checkString('command', command);
  if (line.includes('\0')) throw configError('command holds a NUL character');
  if (Buffer.byteLength(line) > MAX_COMMAND_BYTES) {
    throw configError(`command is longer than ${MAX_COMMAND_BYTES} bytes. Pass a script as stdin`);
  }
  const { stdin = '', maxBuffer = 16 * 1024 * 1024 } = given;
  if (typeof stdin !== 'string' && !Buffer.isBuffer(stdin))
    throw wrongValue('stdin', 'a string or a Buffer', stdin);
  return {
    line,
    askedAt: performance.now(),
    stdin: typeof stdin === 'string' ? Buffer.from(stdin) : stdin,
    maxBuffer: checkInteger('maxBuffer', maxBuffer, 0, MAX_BUFFER_BYTES),
    signal: optional('signal', given.signal, checkSignal),
    timeoutMs: optional('timeoutMs', given.timeoutMs, checkMs),
  };
}

/** Runs a command on a session's channel, and closes that. It may have run, so no error is retryable. */
export function runCommand(channel: Channel, command: Command): Promise<ExecResult> {
  const { settings } = channel;
  const { deadlines } = settings;
  const { timeoutMs, maxBuffer } = command;
  const error = (reason: Reason, message: string, phase: 'channel' | 'stream' = 'stream'): TunnelError =>
    hostError(settings, reason, message, { phase, retryable: false });

  const { maxCommandBytes } = channel.requests;
  if (Buffer.byteLength(command.line) > maxCommandBytes) {
    channel.abort();
    const message = `command is longer than the ${maxCommandBytes} bytes that this host takes. Pass a script as stdin`;
    return Promise.reject(error('config', message, 'channel'));
  }

  return boundedWait({
    signal: command.signal,
    timeoutMs: timeoutMs && Math.max(1, command.askedAt + timeoutMs - performance.now()),
    late: (ms) => error('timeout', `the command did not end within ${formatMs(timeoutMs ?? ms)}`),
    start(resolve, reject) {
      const collector = (stream: string): { add(chunk: Buffer): boolean; text(): string } => {
        const chunks: Buffer[] = [];
        let bytes = 0;
        return {
          add(chunk) {
            bytes += chunk.length;
            if (bytes <= maxBuffer) chunks.push(Buffer.from(chunk));
            else
              reject(error('overloaded', `the command's ${stream} is longer than maxBuffer (${maxBuffer})`));
            return true;
          },
          text: () => Buffer.concat(chunks).toString(),
        };
      };
      const [stdout, stderr] = [collector('stdout'), collector('stderr')];
      let exit: Pick<ExecResult, 'exitCode' | 'signal'> | undefined;

      const unanswered = (): void =>
        reject(error('timeout', `the command did not start within ${formatMs(deadlines.dialMs)}`, 'channel'));
      const cancelStart = timeoutMs === undefined ? afterRunTime(deadlines.dialMs, unanswered) : ignore;
      let ended = false;

      channel.attach({ ...NO_SINK, data: (chunk) => stdout.add(chunk) });
      channel.onExtendedData((chunk) => stderr.add(chunk));
      channel.requests.onExit((exitCode, signal) => (exit = { exitCode, signal }));
      // A command may end without reading its input, so a write that fails is no error.
      channel.onEnd((cause) => {
        if (ended) return;
        ended = true;
        if (cause) reject(restate(cause, cause.message, { retryable: false }));
        else if (exit) resolve({ stdout: stdout.text(), stderr: stderr.text(), ...exit });
        else
          reject(
            error('lost', 'the host closed the channel and gave no exit status, so the output may be cut'),
          );
      });
      channel.requests.exec(command.line, (refused) => {
        if (ended) return;
        cancelStart();
        if (refused) reject(error('target-prohibited', 'it refused to run the command', 'channel'));
        else channel.write(command.stdin, () => channel.end(ignore));
      });
      return () => {
        cancelStart();
        if (!ended) channel.requests.terminate();
        ended = true;
        channel.abort();
      };
    },
  });
}

/** Opens a session's channel on some tunnel. `use` gets it in the instant in which it opens. */
export type OpenSession = <T>(limits: CallerLimits, use: (channel: Channel) => T) => Promise<T>;

/** The calls of a `Remote` that run commands. */
export function commandCalls(open: OpenSession): Pick<Remote, 'exec'> {
  return {
    async exec(line, options) {
      const command = checkCommand(line, options);
      return open(command, (channel) => runCommand(channel, command));
    },
  };
}
