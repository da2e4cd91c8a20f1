// The process of a proxy command: how it is started and ended.
import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, constants, existsSync, mkdtempSync, openSync, rmSync } from 'node:fs';
import { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Readable, Writable } from 'node:stream';
import { promisify } from 'node:util';

/** From the signal that asks a command to end to SIGKILL. A wrapper may have a session to close with its cloud. */
const CLEAN_UP_MS = 3000;
const MKFIFO_MS = 2000;
const IS_POSIX = process.platform !== 'win32';
const SH = '/bin/sh';
/** A shell would do no more than split this at its spaces. */
const PLAIN_WORDS = /^[\p{L}\p{N} _./:=@%+,-]+$/u;

export interface Launch {
  /** As ssh runs a ProxyCommand: by `$SHELL -c "exec …"`, and ended with SIGHUP. */
  likeSsh?: boolean;
  /** The command may prompt on this process's terminal. Its children can then not be signalled as a group. */
  sharesTerminal?: boolean;
}

export interface CommandProcess {
  child: ChildProcess;
  stdin: Writable;
  stdout: Readable;
  stderr: Readable;
  end(): void;
}

/** What must happen to each command that is left when this process exits. */
const atExit = new Set<() => void>();

function endAll(): void {
  for (const end of atExit) end();
}

/** A service account's shell refuses to run, and a container may lack the one that it names, or any. */
function argumentsOf(command: string, { likeSsh, sharesTerminal }: Launch): string[] {
  const own = (likeSsh && process.env.SHELL) || SH;
  const shell = [own, SH].find((path) => existsSync(path) && !/\/(nologin|false)$/.test(path));
  if (shell === undefined) {
    if (PLAIN_WORDS.test(command)) return command.trim().split(/ +/);
    throw new Error(
      `it needs a shell, and there is no ${SH}. Without one, give only a program and plain words`,
    );
  }
  const words = [shell, '-c', likeSsh ? `exec ${command}` : command];
  // Ctrl-C starts our drain, which needs the command.
  return sharesTerminal && existsSync(SH) ? [SH, '-c', `trap '' INT; exec "$@"`, 'sh', ...words] : words;
}

/**
 * The reading and the writing end of three pipes. Node's own are sockets, which Linux does not open by name, so a
 * script's `echo >/dev/stderr` would fail. They still serve where there is no mkfifo, or no folder to write to.
 */
async function realPipes(): Promise<number[] | undefined> {
  if (process.platform !== 'linux') return undefined;
  const ends: number[] = [];
  let folder: string | undefined;
  try {
    const cwd = (folder = mkdtempSync(join(tmpdir(), 'tunnelpool-')));
    const names = ['stdin', 'stdout', 'stderr'];
    await promisify(execFile)('mkfifo', names, { cwd, timeout: MKFIFO_MS });
    for (const name of names) {
      for (const mode of [constants.O_RDONLY, constants.O_WRONLY])
        ends.push(openSync(join(cwd, name), mode | constants.O_NONBLOCK));
    }
    return ends;
  } catch {
    for (const fd of ends) closeSync(fd);
    return undefined;
  } finally {
    if (folder) rmSync(folder, { recursive: true, force: true });
  }
}

export async function startCommand(command: string, launch: Launch): Promise<CommandProcess> {
  const [file = '', ...args] = IS_POSIX ? argumentsOf(command, launch) : [command];
  const hasGroup = IS_POSIX && !launch.sharesTerminal;
  const ends = await realPipes();
  const theirs = ends?.filter((_, index) => [0, 3, 5].includes(index));
  const ours = ends
    ?.filter((fd) => !theirs?.includes(fd))
    .map((fd, index) => new Socket({ fd, readable: index > 0, writable: index === 0 }));
  let child: ChildProcess;
  try {
    child = spawn(file, args, {
      shell: !IS_POSIX,
      stdio: theirs ?? 'pipe',
      detached: hasGroup,
      windowsHide: true,
    });
    await once(child, 'spawn');
  } catch (error) {
    for (const stream of ours ?? []) stream.destroy();
    throw error;
  } finally {
    for (const fd of theirs ?? []) closeSync(fd);
  }
  const [stdin, stdout, stderr] = (ours ?? child.stdio) as unknown as [Writable, Readable, Readable];

  /** Reaches a pipeline's every member, where `child.kill` would reach only the shell. False if none is left. */
  const signal = (name: NodeJS.Signals | 0): boolean => {
    if (!hasGroup || child.pid === undefined) return child.kill(name);
    try {
      return process.kill(-child.pid, name);
    } catch {
      return false;
    }
  };
  const farewell = launch.likeSsh && IS_POSIX ? 'SIGHUP' : 'SIGTERM';
  let timer: NodeJS.Timeout | undefined;
  // As with ssh, a command that was not yet asked to end may clean up after we have gone.
  const leave = (): unknown => signal(launch.likeSsh && !timer ? farewell : 'SIGKILL');
  const forget = (): void => {
    clearTimeout(timer);
    if (atExit.delete(leave) && atExit.size === 0) process.off('exit', endAll);
    stderr.destroy();
  };
  if (atExit.size === 0) process.on('exit', endAll);
  atExit.add(leave);

  const end = (): void => {
    timer = setTimeout(() => {
      signal('SIGKILL');
      forget();
    }, CLEAN_UP_MS).unref();
    // stderr stays open, or a word about its cleaning up would kill the command. It must not hold this process.
    if (stderr instanceof Socket) stderr.unref();
    if (!signal(farewell)) forget();
    stdin.destroy();
    stdout.destroy();
    child.once('exit', () => {
      if (!signal(0)) forget();
    });
  };
  return { child, stdin, stdout, stderr, end };
}
