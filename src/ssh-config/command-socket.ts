import { spawn, type ChildProcessWithoutNullStreams as Child } from 'node:child_process';
import { once } from 'node:events';
import { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';

/** The end of stderr is kept: that is where a program says why it stops. */
const MAX_STDERR_LENGTH = 1000;
/** From the end of stdout to the exit status, and from SIGTERM to SIGKILL. */
const GRACE_MS = 500;
const HAS_GROUPS = process.platform !== 'win32';

const running = new Set<Child>();

/** Reaches a pipeline's every member, where `child.kill` would reach only the shell. False if none is left. */
function signalGroup(child: Child, signal: NodeJS.Signals | 0): boolean {
  if (!HAS_GROUPS || child.pid === undefined) return child.kill(signal);
  try {
    return process.kill(-child.pid, signal);
  } catch {
    return false;
  }
}

function killAll(): void {
  for (const child of running) signalGroup(child, 'SIGKILL');
}

function end(child: Child): void {
  const forget = (): void => {
    clearTimeout(timer);
    if (running.delete(child) && running.size === 0) process.off('exit', killAll);
  };
  const timer = setTimeout(() => {
    signalGroup(child, 'SIGKILL');
    forget();
  }, GRACE_MS).unref();
  for (const stream of [child.stdin, child.stdout, child.stderr]) stream.destroy();
  if (!signalGroup(child, 'SIGTERM')) forget();
  child.once('exit', () => {
    if (!signalGroup(child, 0)) forget();
  });
}

/** A command's stdin and stdout as one stream, which fails if the command does. */
export class CommandSocket extends Duplex {
  readonly #child: Child;
  #stderr = '';
  #hasSpoken = false;
  /** A failure waits here until the reader has had every byte before it. */
  #failure: TunnelError | undefined;

  static async start(command: string, shell: string | true, allowHalfOpen: boolean): Promise<CommandSocket> {
    try {
      const child = spawn(command, { shell, detached: HAS_GROUPS, windowsHide: true });
      await once(child, 'spawn');
      return new CommandSocket(child, allowHalfOpen);
    } catch (cause) {
      const message = `the proxy command did not start: ${messageOf(cause)}`;
      throw new TunnelError('unreachable', message, { phase: 'connect', code: codeOf(cause), cause });
    }
  }

  private constructor(child: Child, allowHalfOpen: boolean) {
    super({ allowHalfOpen });
    this.#child = child;
    if (running.size === 0) process.on('exit', killAll);
    running.add(child);
    child.on('error', (error) => this.destroy(error));
    child.stdin.on('error', ignore);
    child.stderr.on('error', ignore);
    child.stderr.setEncoding('utf8').on('data', (text: string) => {
      this.#stderr = (this.#stderr + text).slice(-MAX_STDERR_LENGTH);
    });
    child.stdout.on('error', () => this.#afterExit(() => this.#fail('dropped its connection')));
    child.stdout.on('data', (chunk: Buffer) => {
      this.#hasSpoken = true;
      if (!this.push(chunk)) child.stdout.pause();
    });
    child.stdout.on('end', () => this.#afterExit(() => this.#endReading()));
  }

  /** What the command has written to stderr, for the error of an attempt that gives up on it. */
  get diagnostics(): string | undefined {
    return this.#said && `The proxy command said: ${this.#said}`;
  }

  get #said(): string | undefined {
    return this.#stderr.trim().replace(/\s*\n/g, '; ') || undefined;
  }

  /** A pipe closes a moment before the exit status and the last of stderr arrive. */
  #afterExit(callback: () => void): void {
    const child = this.#child;
    const finish = (): void => {
      clearTimeout(timer);
      child.off('exit', check);
      child.stderr.off('close', check);
      if (!this.destroyed) callback();
    };
    const check = (): void => {
      if ((child.exitCode ?? child.signalCode) !== null && child.stderr.closed) finish();
    };
    const timer = setTimeout(finish, GRACE_MS);
    child.on('exit', check);
    child.stderr.on('close', check);
    check();
  }

  #endReading(): void {
    const { exitCode, signalCode } = this.#child;
    if (exitCode || signalCode || (!this.#hasSpoken && this.diagnostics)) this.#fail('closed its output');
    else this.push(null);
  }

  #fail(ifStillRunning: string): void {
    const { exitCode, signalCode } = this.#child;
    let outcome = ifStillRunning;
    if (signalCode !== null) outcome = `was killed by ${signalCode}`;
    if (exitCode !== null) outcome = `exited with status ${exitCode}`;
    // The command line stays out of the message, as it may hold a token.
    const said = this.#said ? `, and said: ${this.#said}` : '';
    this.#failure ??= new TunnelError('unreachable', `the proxy command ${outcome}${said}`);
    if (this.readableLength === 0) this.destroy(this.#failure);
  }

  override read(size?: number): unknown {
    const chunk: unknown = super.read(size);
    if (this.#failure && (chunk === null || this.readableLength === 0)) this.destroy(this.#failure);
    return chunk;
  }

  override _read(): void {
    this.#child.stdout.resume();
  }

  override _write(chunk: Buffer, _encoding: string, callback: (error?: Error | null) => void): void {
    this.#child.stdin.write(chunk, (error) => {
      if (!error) callback();
      // EPIPE says nothing of the cause.
      else this.#afterExit(() => this.#fail('closed its input'));
    });
  }

  override _final(callback: () => void): void {
    this.#child.stdin.end();
    callback();
  }

  override _destroy(error: Error | null, callback: (error: Error | null) => void): void {
    end(this.#child);
    callback(error);
  }
}
