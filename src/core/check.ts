// Checks of what callers pass. Each names the option that it refuses, and none shows a string's
// content, which may be a secret in the wrong place.
import { TunnelError } from './errors.js';
import { clip, printable } from './text.js';

/** The longest delay that Node's timers hold. A longer one fires at once. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

/** The arguments that messages call by a phrase, and their names in the signatures. */
const ARGUMENTS = new Map([
  ['a host', 'host'],
  ['the target', 'to'],
  ['the address', 'at'],
  ['the destination', 'destination'],
  ['the command', 'command'],
]);

/**
 * `error.option` for what messages call `name`. It leaves out the function in `knownHosts: files[0]`, and the call in
 * `auth().privateKey`. Any other phrase, such as "the options of dial", is no one option.
 */
function pathOf(name: string): string | undefined {
  const path = name
    .replace(/^\w+: |\(\)/g, '')
    .replace(/^(?:the user in )?([^.]+)/, (_, first: string) => ARGUMENTS.get(first) ?? first);
  return path.includes(' ') ? undefined : path;
}

/** The fields of a host, like those of a function's options, have paths that start with the field. */
function pathOfField(name: string, key: string): string {
  const parent = name === 'a host' ? undefined : pathOf(name);
  return parent === undefined ? key : `${parent}.${key}`;
}

/** `name` is that of the option at fault, if there is one. */
export function configError(message: string, cause?: unknown, name?: string): TunnelError {
  return new TunnelError('config', message, { cause, option: name && pathOf(name) });
}

/** Its message is the option's name, and then the problem. */
export function optionError(name: string, problem: string, cause?: unknown): TunnelError {
  return configError(`${name} ${problem}`, cause, name);
}

function describe(value: unknown): string {
  if (value === null || ['undefined', 'number', 'boolean'].includes(typeof value)) return String(value);
  if (Array.isArray(value)) return value.length === 0 ? 'an empty array' : 'an array';
  return typeof value === 'object' ? 'an object' : `a ${typeof value}`;
}

export function wrongValue(name: string, expected: string, value: unknown): TunnelError {
  if (value === '') return optionError(name, `is empty. It must be ${expected}`);
  return optionError(name, `must be ${expected}, not ${describe(value)}`);
}

/** An object with no key beyond `known`. Absent counts as empty. */
export function checkObject<Key extends string>(
  name: string,
  value: unknown,
  known: readonly Key[],
): Partial<Record<Key, unknown>> {
  if (value === undefined) return {};
  if (typeof value !== 'object' || value === null || Array.isArray(value)) {
    throw wrongValue(name, 'an object', value);
  }
  for (const key of Object.keys(value)) {
    if (!known.includes(key as Key)) {
      const shown = clip(key, 40);
      throw new TunnelError('config', `unknown option "${shown}" in ${name}. Known: ${known.join(', ')}`, {
        option: pathOfField(name, printable(shown)),
      });
    }
  }
  return value;
}

export function checkNumber(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === 'number' && value >= min && value <= max) return value;
  throw wrongValue(name, `a number from ${min} to ${max}`, value);
}

export function checkInteger(name: string, value: unknown, min: number, max = MAX_TIMER_MS): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  throw wrongValue(name, `a whole number from ${min} to ${max}`, value);
}

export function checkMs(name: string, value: unknown): number {
  return checkNumber(name, value, 1, MAX_TIMER_MS);
}

/** Unlike a deadline, a drain may be 0: cut at once. */
export function checkDrainMs(name: string, value: unknown): number {
  return checkNumber(name, value, 0, MAX_TIMER_MS);
}

export function checkString(name: string, value: unknown): string {
  if (value === '') throw optionError(name, 'is empty');
  if (typeof value === 'string') return value;
  throw wrongValue(name, 'a string', value);
}

/** A name that is pasted, or read from a file, often has white space around it. */
export function checkTrimmed(name: string, value: unknown): string {
  return checkString(name, typeof value === 'string' ? value.trim() : value);
}

export function checkBoolean(name: string, value: unknown): boolean {
  if (typeof value === 'boolean') return value;
  throw wrongValue(name, 'true or false', value);
}

export function checkFunction(name: string, value: unknown): (...args: unknown[]) => unknown {
  if (typeof value === 'function') return value as (...args: unknown[]) => unknown;
  throw wrongValue(name, 'a function', value);
}

export function checkSignal(name: string, value: unknown): AbortSignal {
  if (value instanceof AbortSignal) return value;
  throw wrongValue(name, 'an AbortSignal', value);
}

export function checkArray<T>(name: string, value: unknown, each: (name: string, item: unknown) => T): T[] {
  if (!Array.isArray(value)) throw wrongValue(name, 'an array', value);
  return Array.from(value as unknown[], (item, index) => each(`${name}[${index}]`, item));
}

/** Applies `check` to an option that may be left out. */
export function optional<T>(
  name: string,
  value: unknown,
  check: (name: string, value: unknown) => T,
): T | undefined {
  return value === undefined ? undefined : check(name, value);
}

/** An object of durations, each of which falls back on its value in `defaults`. */
export function checkDurations<Durations extends Record<string, number | undefined>>(
  name: string,
  value: unknown,
  defaults: Durations,
): Durations {
  if (value === undefined) return defaults;
  const keys = Object.keys(defaults);
  const given = checkObject(name, value, keys);
  const entries = keys.map((key) => [key, optional(`${name}.${key}`, given[key], checkMs) ?? defaults[key]]);
  return Object.fromEntries(entries) as Durations;
}
