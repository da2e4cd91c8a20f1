// Checks of what callers pass to exec, spawn and kill.
import {
  checkInteger,
  checkMs,
  checkObject,
  checkSignal,
  checkString,
  configError,
  optional,
  optionError,
  wrongValue,
} from '../../core/check.js';
import type { CallerLimits } from '../../core/time/deadline.js';

/** It travels in one packet, and a host may hang up on a larger one. */
const MAX_COMMAND_BYTES = 32_000;
/** Output may become a string, and V8 holds none much longer. */
const MAX_BUFFER_BYTES = 500 * 1024 * 1024;
/** All that SSH can carry (RFC 4254, section 6.10). */
const SIGNALS = 'ABRT ALRM FPE HUP ILL INT KILL PIPE QUIT SEGV TERM USR1 USR2'.split(' ');

export interface Command extends CallerLimits {
  line: string;
  /** When it was asked for. `timeoutMs` counts from here. */
  askedAt: number;
}

export interface ExecCommand extends Command {
  stdin: Buffer;
  maxBuffer: number;
  encoding: 'buffer' | 'utf8' | undefined;
}

/** UTF-8 has no bytes for half of a character, and Node would send those of U+FFFD in its place. */
function checkWellFormed(name: string, text: string): string {
  if (!/\p{Surrogate}/u.test(text)) return text;
  throw optionError(name, 'holds a lone surrogate, which UTF-8 cannot carry. Was it cut inside a character?');
}

function checkCommand(command: unknown, given: { signal?: unknown; timeoutMs?: unknown }): Command {
  const line = checkWellFormed('command', checkString('command', command));
  if (line.includes('\0')) throw optionError('command', 'holds a NUL character');
  if (Buffer.byteLength(line) > MAX_COMMAND_BYTES) {
    throw optionError('command', `is longer than ${MAX_COMMAND_BYTES} bytes. Pass a script as stdin`);
  }
  return {
    line,
    askedAt: performance.now(),
    signal: optional('signal', given.signal, checkSignal),
    timeoutMs: optional('timeoutMs', given.timeoutMs, checkMs),
  };
}

export function checkSpawn(command: unknown, options: unknown): Command {
  if (Array.isArray(options)) throw configError('spawn takes one command line, and no array of arguments');
  return checkCommand(command, checkObject('the options of spawn', options, ['signal', 'timeoutMs']));
}

export function checkExec(command: unknown, options: unknown): ExecCommand {
  const known = ['stdin', 'signal', 'timeoutMs', 'maxBuffer', 'encoding'] as const;
  const given = checkObject('the options of exec', options, known);
  const checked = checkCommand(command, given);
  const { stdin = '', maxBuffer = 16 * 1024 * 1024, encoding } = given;
  if (typeof stdin !== 'string' && !Buffer.isBuffer(stdin))
    throw wrongValue('stdin', 'a string or a Buffer', stdin);
  if (encoding !== undefined && encoding !== 'buffer' && encoding !== 'utf8')
    throw optionError('encoding', 'must be "buffer" or "utf8", or be left out for exact UTF-8 text');
  return {
    ...checked,
    stdin: typeof stdin === 'string' ? Buffer.from(checkWellFormed('stdin', stdin)) : stdin,
    maxBuffer: checkInteger('maxBuffer', maxBuffer, 0, MAX_BUFFER_BYTES),
    encoding,
  };
}

/** Gives the name as SSH has it, without `SIG`. */
export function checkSignalName(signal: unknown): string {
  const name = checkString('signal', signal).toUpperCase().replace(/^SIG/, '');
  if (SIGNALS.includes(name)) return name;
  throw optionError('signal', `must be one of ${SIGNALS.map((each) => `SIG${each}`).join(', ')}`);
}
