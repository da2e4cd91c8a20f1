import { homedir } from 'node:os';
import { dirname, join } from 'node:path';

/** A container's user may have no home at all. */
export function sshFolder(): string | undefined {
  try {
    return homedir() ? join(homedir(), '.ssh') : undefined;
  } catch {
    return undefined;
  }
}

/** Where there is no home it is the root, as Docker has it. */
export function homeFolder(): string {
  return dirname(sshFolder() ?? '/.ssh');
}

export function programData(): string {
  return process.env.ProgramData ?? String.raw`C:\ProgramData`;
}

/** Where the system keeps ssh's files for all users. */
export function systemSshFolder(): string {
  return process.platform === 'win32' ? join(programData(), 'ssh') : '/etc/ssh';
}
