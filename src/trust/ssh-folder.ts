import { homedir } from 'node:os';
import { join } from 'node:path';

/** A container's user may have no home at all. */
export function sshFolder(): string | undefined {
  try {
    return homedir() ? join(homedir(), '.ssh') : undefined;
  } catch {
    return undefined;
  }
}

export function programData(): string {
  return process.env.ProgramData ?? String.raw`C:\ProgramData`;
}

/** Where the system keeps ssh's files for all users. */
export function systemSshFolder(): string {
  return process.platform === 'win32' ? join(programData(), 'ssh') : '/etc/ssh';
}
