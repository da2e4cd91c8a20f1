// Everything that the command says on stderr, or in its log file.
import { appendFileSync } from 'node:fs';
import { format, inspect, stripVTControlCharacters } from 'node:util';
import createDebug from 'debug';
import { isError, TunnelError } from '../../core/errors.js';
import { printable } from '../../core/text.js';

export type Verbosity = 'quiet' | 'normal' | 'verbose' | 'debug';

type Level = 'debug' | 'info' | 'warn' | 'error' | 'fatal';
/** What a line of JSON holds beside its message. */
type Fields = Record<string, unknown>;

const MAX_HELD_LINES = 1000;

/** A reader such as `jq -r` undoes JSON's own escapes, and a host's text must stay harmless after that too. */
function shown(_key: string, value: unknown): unknown {
  if (typeof value === 'string') return printable(value);
  if (typeof value === 'number') return Math.round(value * 10) / 10;
  return isError(value) && !(value instanceof TunnelError) ? { message: value.message } : value;
}

class Report {
  verbosity: Verbosity = 'normal';
  /** Only `setFormat` sets it. */
  isJson = false;
  #held: string[] | undefined;
  readonly #warned = new Set<string>();
  /** The log goes to this descriptor in place of stderr. */
  file: number | undefined;
  /** Hears every line too. */
  copy: ((line: string) => void) | undefined;

  /** In JSON, even a crash is a line of the log. */
  setFormat(name: 'text' | 'json'): void {
    this.isJson = name === 'json';
    process.off('uncaughtException', this.#crash);
    if (this.isJson) process.on('uncaughtException', this.#crash);
  }

  /** The error that ends the command goes to stderr even if there is a log file. */
  fatal(message: string): void {
    const line = this.isJson ? this.#lineOf('fatal', message) : `tunnelpool: ${message}`;
    this.write(line);
    if (this.file !== undefined) process.stderr.write(`${printable(line)}\n`);
  }

  /** A failure that will last until somebody mends it. -q does not hush it. */
  alert(message: string, fields?: Fields): void {
    this.write(this.#lineOf('error', message, fields));
  }

  /** What another program says, which may be a link to sign in at. -q does not hush it. */
  relay(message: string, fields?: Fields): void {
    this.write(this.#lineOf('info', message, fields));
  }

  /** Once only, however many destinations share the cause. */
  warn(message: string): void {
    if (this.#warned.has(message)) return;
    this.#warned.add(message);
    this.info(`warning: ${message}`);
  }

  forgetWarnings(): void {
    this.#warned.clear();
  }

  info(message: string, fields?: Fields): void {
    const level = fields?.error || message.startsWith('warning: ') ? 'warn' : 'info';
    if (this.verbosity !== 'quiet') this.write(this.#lineOf(level, message, fields));
  }

  detail(message: string, fields?: Fields): void {
    if (this.verbosity === 'verbose' || this.verbosity === 'debug')
      this.write(this.#lineOf('debug', message, fields));
  }

  /** A line of the `debug` package, which may start with the time. */
  debug(line: string): void {
    this.write(this.isJson ? this.#lineOf('debug', line.replace(/^(\d\S+Z)? +/, '')) : line);
  }

  /** Keeps lines back while a person answers a prompt. Returns what lets them through. */
  hold(): () => void {
    const held: string[] = (this.#held = []);
    return () => {
      this.#held = undefined;
      for (const line of held) this.write(line);
    };
  }

  /** For a line that has its final form. */
  write(line: string): void {
    if (this.#held && this.#held.length < MAX_HELD_LINES) {
      this.#held.push(line);
      return;
    }
    this.copy?.(line);
    const text = `${printable(line)}\n`;
    try {
      if (this.file === undefined) process.stderr.write(text);
      else appendFileSync(this.file, text);
    } catch {
      // A full disk is no reason to drop the tunnels.
    }
  }

  #lineOf(level: Level, msg: string, fields?: Fields): string {
    const time = new Date().toISOString();
    return this.isJson ? JSON.stringify({ time, level, msg, ...fields }, shown) : `${time} ${msg}`;
  }

  readonly #crash = (error: unknown): void => {
    this.#held = undefined;
    this.fatal(inspect(error));
    process.exit(1);
  };
}

export const report = new Report();
createDebug.log = (...parts: unknown[]) => report.debug(stripVTControlCharacters(format(...parts)));
