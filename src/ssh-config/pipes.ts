// Real pipes for a child. Node's own are sockets, which Linux does not open by name, so a script's
// `echo >/dev/stderr` would fail. A FIFO would not do either: to open one blocks once its other end is closed.
import { spawn } from 'node:child_process';
import { closeSync, constants, openSync } from 'node:fs';
import { Socket } from 'node:net';
import { ignore } from '../core/callback.js';
import { boundedWait } from '../core/time/deadline.js';

export const SH = '/bin/sh';
const SHELL_MS = 5000;
/** Makes three pipes, prints the id of the process that has them as 4, 5 and 6, and ends with its input. */
const HOLD_PIPES = `exec 3<&0; : | { exec 4<&0; : | { exec 5<&0; : | { exec 6<&0
  read -r pid rest </proc/self/stat; echo "$pid"; read -r rest <&3; }; }; }`;

/** Each list is in the order stdin, stdout, stderr. */
export interface Pipes {
  ours: Socket[];
  theirs: number[];
}

function openPipesOf(pid: number): Pipes {
  const opened: number[] = [];
  const open = (fd: number, writes: boolean): number => {
    const end = openSync(`/proc/${pid}/fd/${fd}`, writes ? constants.O_WRONLY : constants.O_RDONLY);
    opened.push(end);
    return end;
  };
  try {
    const theirs = [open(4, false), open(5, true), open(6, true)];
    const ours = [open(4, true), open(5, false), open(6, false)];
    return {
      theirs,
      ours: ours.map((fd, index) => new Socket({ fd, readable: index > 0, writable: index === 0 })),
    };
  } catch (error) {
    for (const fd of opened) closeSync(fd);
    throw error;
  }
}

/** Gives nothing where there is no shell or no /proc, and Node's own must serve. */
export async function realPipes(signal: AbortSignal | undefined): Promise<Pipes | undefined> {
  if (process.platform !== 'linux') return undefined;
  return boundedWait<Pipes>({
    signal,
    defaultMs: SHELL_MS,
    late: () => new Error('the shell made no pipes'),
    start(resolve, reject) {
      const shell = spawn(SH, ['-c', HOLD_PIPES], { stdio: ['pipe', 'pipe', 'ignore'], env: {} });
      shell.on('error', reject).on('close', () => reject(new Error('the shell has ended')));
      // A child that did not start may have no streams.
      if (shell.pid === undefined) return ignore;
      shell.stdout.once('data', (pid: Buffer) => {
        try {
          resolve(openPipesOf(Number(pid)));
        } catch (error) {
          reject(error as Error);
        }
      });
      return () => {
        shell.stdout.removeAllListeners('data').destroy();
        shell.stdin.destroy();
      };
    },
  }).catch(() => {
    signal?.throwIfAborted();
    return undefined;
  });
}
