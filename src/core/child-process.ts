// How a child process is ended, with whatever it has started, and at the latest when this process exits.
import { type ChildProcess, spawn, type StdioOptions } from 'node:child_process';
import { closeSync, openSync } from 'node:fs';
import type { Cancel } from './time/clock.js';

const atExit = new Set<() => void>();

function runAtExit(): void {
  for (const callback of atExit) callback();
}

/** All callbacks share one listener, so many children cause no leak warning. */
export function onExit(callback: () => void): Cancel {
  if (atExit.size === 0) process.on('exit', runAtExit);
  atExit.add(callback);
  return () => {
    if (atExit.delete(callback) && atExit.size === 0) process.off('exit', runAtExit);
  };
}

/** A child's process group, which holds a pipeline's every member, or the child alone if it has none of its own. */
export class ProcessGroup {
  /** As `kill` takes it. Unset once no process is left, since ids are reused. */
  id: number | undefined;

  constructor(child: ChildProcess, isDetached: boolean) {
    this.id = child.pid && (isDetached ? -child.pid : child.pid);
    child.once('exit', () => {
      if (!isDetached || !this.signal(0)) this.id = undefined;
    });
  }

  /** False if no process was left to take it. */
  signal(name: NodeJS.Signals | 0): boolean {
    try {
      return this.id !== undefined && process.kill(this.id, name);
    } catch {
      this.id = undefined;
      return false;
    }
  }
}

/** Node gives a child its own group only with a new session, where it could not prompt on this process's terminal. */
function mayHaveOwnGroup(): boolean {
  try {
    closeSync(openSync('/dev/tty', 'r'));
    return false;
  } catch {
    return process.platform !== 'win32';
  }
}

/**
 * Starts a program that is to print an answer and exit. Until it has done both, `stop` kills its group, and so does this
 * process's exit. After that, a daemon which it has started is left running. Call `stop` however the wait ends.
 */
export function spawnForAnswer(
  file: string,
  args: string[],
  options: { stdio: StdioOptions; windowsHide?: boolean },
): { child: ChildProcess; stop: Cancel } {
  const detached = mayHaveOwnGroup();
  const child = spawn(file, args, { ...options, detached });
  const group = new ProcessGroup(child, detached);
  const stop = (): void => {
    unwatch();
    if (finalStatusOf(child) === undefined) group.signal('SIGKILL');
    child.stdout?.destroy();
  };
  const unwatch = onExit(stop);
  return { child, stop };
}

/** A child's exit code or signal, once all of its stdout has been read too. */
export function finalStatusOf({ exitCode, signalCode, stdout }: ChildProcess): number | string | undefined {
  return stdout?.readableEnded ? (exitCode ?? signalCode ?? undefined) : undefined;
}
