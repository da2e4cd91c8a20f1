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
