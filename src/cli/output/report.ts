// Everything that the command says on stderr, or in its log file.
import { appendFileSync } from 'node:fs';
import { format, stripVTControlCharacters } from 'node:util';
import createDebug from 'debug';
import { printable } from '../../core/text.js';

export type Verbosity = 'quiet' | 'normal' | 'verbose' | 'debug';

const MAX_HELD_LINES = 1000;

class Report {
  verbosity: Verbosity = 'normal';
  #held: string[] | undefined;
  readonly #warned = new Set<string>();
  /** The log goes to this descriptor in place of stderr. */
  file: number | undefined;
  /** Hears every line too. */
  copy: ((line: string) => void) | undefined;

  /** The error that ends the command goes to stderr even if there is a log file. */
  fatal(line: string): void {
    this.write(`tunnelpool: ${line}`);
    if (this.file !== undefined) process.stderr.write(`tunnelpool: ${printable(line)}\n`);
  }

  /** A failure that will last until somebody mends it. -q does not hush it. */
  alert(line: string): void {
    this.write(`${new Date().toISOString()} ${line}`);
  }

  /** Once only, however many destinations share the cause. */
  warn(line: string): void {
    if (this.#warned.has(line)) return;
    this.#warned.add(line);
    this.info(`warning: ${line}`);
  }

  info(line: string): void {
    if (this.verbosity !== 'quiet') this.alert(line);
  }

  detail(line: string): void {
    if (this.verbosity !== 'normal') this.info(line);
  }

  /** Keeps lines back while a person answers a prompt. Returns what lets them through. */
  hold(): () => void {
    const held: string[] = (this.#held = []);
    return () => {
      this.#held = undefined;
      for (const line of held) this.write(line);
    };
  }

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
}

export const report = new Report();
createDebug.log = (...parts: unknown[]) => report.write(stripVTControlCharacters(format(...parts)));
