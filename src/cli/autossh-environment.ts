// The AUTOSSH_* variables. As in autossh, they apply with or without -f.
import { openSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { resolve } from 'node:path';
import { messageOf } from '../core/errors.js';
import type { Arguments } from './args/arguments.js';

const IGNORED = 'DEBUG FIRST_POLL LOGLEVEL MAXLIFETIME MAXSTART MESSAGE PATH POLL PORT'.split(' ');

/** Those that are set and have no effect. A monitor port of 0 asks for nothing. */
export function ignoredVariables(): string[] {
  return IGNORED.map((name) => `AUTOSSH_${name}`).filter(
    (name) => process.env[name] && !(name === 'AUTOSSH_PORT' && process.env[name] === '0'),
  );
}

/** Whether to go on trying after a refusal at the start: of the login under -f, or of a -R under ExitOnForwardFailure. */
export function outlastsRefusal(): boolean {
  return process.env.AUTOSSH_GATETIME === '0';
}

/** The descriptor of the file that -E or AUTOSSH_LOGFILE names, if either does. */
export function openLogFile({ logFile }: Arguments): number | undefined {
  const path = logFile ?? process.env.AUTOSSH_LOGFILE;
  try {
    return path ? openSync(path, 'a', 0o600) : undefined;
  } catch (cause) {
    throw new Error(`cannot open the log file: ${messageOf(cause)}`, { cause });
  }
}

/** Writes AUTOSSH_PIDFILE, and removes it when this process exits. */
export function writePidFile(): void {
  if (!process.env.AUTOSSH_PIDFILE) return;
  const path = resolve(process.env.AUTOSSH_PIDFILE);
  const text = `${process.pid}\n`;
  try {
    writeFileSync(path, text, { mode: 0o644 });
  } catch (cause) {
    throw new Error(`cannot write AUTOSSH_PIDFILE: ${messageOf(cause)}`, { cause });
  }
  process.once('exit', () => {
    try {
      // A successor may have written its own while this process drained.
      if (readFileSync(path, 'utf8') === text) rmSync(path);
    } catch {
      // It is gone already, or its folder is not ours to change.
    }
  });
}
