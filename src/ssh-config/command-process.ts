// The process of a proxy command: how it is started and ended.
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, existsSync } from 'node:fs';
import type { Socket } from 'node:net';
import { ignore } from '../core/callback.js';
import { onExit, ProcessGroup } from '../core/child-process.js';
import type { Cancel } from '../core/time/clock.js';
import { realPipes, SH } from './pipes.js';

/** From the signal that asks a command to end to SIGKILL. A wrapper may have a session to close with its cloud. */
const CLEAN_UP_MS = 3000;
/** Watches a process or a group for that long, and kills it if it is still there. */
const KILL_LATER = `left=${CLEAN_UP_MS / 100}
  while kill -0 "$1"; do [ $((left -= 1)) -ge 0 ] && sleep 0.1 || { kill -9 "$1"; break; }; done`;
const IS_POSIX = process.platform !== 'win32';
/** A shell would do no more than split this at its spaces. */
const PLAIN_WORDS = /^[\p{L}\p{N} _./:=@%+,-]+$/u;

export interface Launch {
  /** As ssh runs a ProxyCommand: by `$SHELL -c "exec …"`, and ended with SIGHUP. */
  likeSsh?: boolean;
  /** The command may prompt on this process's terminal. Its children can then not be signalled as a group. */
  sharesTerminal?: boolean;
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

export class CommandProcess {
  readonly child: ChildProcess;
  readonly stdin: Socket;
  readonly stdout: Socket;
  readonly stderr: Socket;
  readonly #group: ProcessGroup;
  readonly #unwatchExit: Cancel;
  readonly #farewell: NodeJS.Signals;
  /** Set once the command has been asked to end. */
  #killTimer: NodeJS.Timeout | undefined;

  static async start(command: string, launch: Launch, signal?: AbortSignal): Promise<CommandProcess> {
    const [file = '', ...args] = IS_POSIX ? argumentsOf(command, launch) : [command];
    const detached = IS_POSIX && !launch.sharesTerminal;
    const pipes = await realPipes(signal);
    try {
      const stdio = pipes?.theirs ?? 'pipe';
      const child = spawn(file, args, { shell: !IS_POSIX, stdio, detached, windowsHide: true });
      await once(child, 'spawn');
      const farewell = launch.likeSsh && IS_POSIX ? 'SIGHUP' : 'SIGTERM';
      return new CommandProcess(child, pipes?.ours ?? child.stdio, detached, farewell);
    } catch (error) {
      for (const stream of pipes?.ours ?? []) stream.destroy();
      throw error;
    } finally {
      for (const fd of pipes?.theirs ?? []) closeSync(fd);
    }
  }

  private constructor(child: ChildProcess, streams: unknown[], hasGroup: boolean, farewell: NodeJS.Signals) {
    this.child = child;
    [this.stdin, this.stdout, this.stderr] = streams as [Socket, Socket, Socket];
    this.#group = new ProcessGroup(child, hasGroup);
    this.#farewell = farewell;
    child.once('exit', () => {
      if (this.#group.id === undefined && this.#killTimer) this.#forget();
    });
    this.#unwatchExit = onExit(() => this.#leave());
  }

  /** Asks the command to end, and kills it after CLEAN_UP_MS. */
  end(): void {
    this.#killTimer = setTimeout(() => {
      this.#group.signal('SIGKILL');
      this.#forget();
    }, CLEAN_UP_MS).unref();
    // stderr stays open, or a word about its cleaning up would kill the command. It must not hold this process.
    this.stderr.unref();
    if (!this.#group.signal(this.#farewell)) this.#forget();
    this.stdin.destroy();
    this.stdout.destroy();
  }

  /** No timer outlives this process, so a shell takes over the command's stderr and its deadline. */
  #leave(): void {
    if (!this.#group.signal(this.#killTimer ? 0 : this.#farewell)) return;
    try {
      const watcher = spawn(SH, ['-c', KILL_LATER, 'sh', String(this.#group.id)], {
        stdio: [this.stderr.destroyed ? 'ignore' : this.stderr, 'ignore', 'ignore'],
        detached: true,
      });
      if (watcher.on('error', ignore).pid !== undefined) return;
    } catch {
      // Node throws some failures to start, and reports others as an event.
    }
    this.#group.signal('SIGKILL');
  }

  #forget(): void {
    clearTimeout(this.#killTimer);
    this.#unwatchExit();
    this.stderr.destroy();
  }
}
