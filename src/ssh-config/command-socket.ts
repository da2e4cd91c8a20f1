import { Duplex } from 'node:stream';
import { stripVTControlCharacters } from 'node:util';
import { ignore } from '../core/callback.js';
import type { DialOptions } from '../core/dialer.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import type { CommandStream } from '../ssh/attempt/phases.js';
import { CommandProcess, type Launch } from './command-process.js';

/** The end of stderr is kept: that is where a program says why it stops. */
const MAX_STDERR_LENGTH = 1000;
/** From the end of stdout to the exit status. */
const GRACE_MS = 500;
/** Text with no line feed may be a prompt, so it is passed on at this age, or at this length. */
const LINE_MS = 200;
const MAX_LINE_LENGTH = 16 * 1024;

export interface CommandOptions extends Launch {
  /** The user has said how long a connection may take, so a sign-in link gains no time. */
  hasTimeout?: boolean;
}

/** A command's stdin and stdout as one stream, which fails if the command does. */
export class CommandSocket extends Duplex implements CommandStream {
  onText: ((text: string) => void) | undefined;
  showedLink = false;
  readonly #command: CommandProcess;
  readonly #hasTimeout: boolean;
  #stderr = '';
  #unfinishedLine = '';
  #lineTimer: NodeJS.Timeout | undefined;
  #hasSpoken = false;
  /** A failure waits here until the reader has had every byte before it. */
  #failure: TunnelError | undefined;

  static async start(
    command: string,
    options: CommandOptions,
    { signal, allowHalfOpen = false }: DialOptions,
  ): Promise<CommandSocket> {
    try {
      signal?.throwIfAborted();
      const started = await CommandProcess.start(command, options, signal);
      const socket = new CommandSocket(started, options, allowHalfOpen);
      if (signal?.aborted) socket.destroy();
      signal?.throwIfAborted();
      return socket;
    } catch (cause) {
      signal?.throwIfAborted();
      const message = `the proxy command did not start: ${messageOf(cause)}`;
      throw new TunnelError('unreachable', message, { phase: 'connect', code: codeOf(cause), cause });
    }
  }

  private constructor(command: CommandProcess, options: CommandOptions, allowHalfOpen: boolean) {
    super({ allowHalfOpen });
    this.#command = command;
    this.#hasTimeout = options.hasTimeout ?? false;
    command.stdin.on('error', ignore);
    command.stderr.on('error', ignore);
    command.stderr.setEncoding('utf8').on('data', (text: string) => this.#hear(text));
    command.stdout.on('error', () => this.#afterExit(() => this.#fail('dropped its connection')));
    command.stdout.on('data', (chunk: Buffer) => {
      this.#hasSpoken = true;
      if (!this.push(chunk)) command.stdout.pause();
    });
    command.stdout.on('end', () => this.#afterExit(() => this.#endReading()));
  }

  /** What the command has written to stderr, for the error of an attempt that gives up on it. */
  get diagnostics(): string | undefined {
    return this.#said && `The proxy command said: ${this.#said}`;
  }

  get #said(): string | undefined {
    return this.#stderr.trim().replace(/\s*\n/g, '; ') || undefined;
  }

  #hear(text: string): void {
    this.#stderr = (this.#stderr + text).slice(-MAX_STDERR_LENGTH);
    if (!this.onText || this.destroyed) return;
    const all = (this.#unfinishedLine += text);
    const length = all.length > MAX_LINE_LENGTH ? all.length : all.lastIndexOf('\n') + 1;
    if (length > 0) this.#passOn(length);
    // More text does not restart the timer, or a spinner would hide the link before it.
    if (this.#unfinishedLine) this.#lineTimer ??= setTimeout(() => this.#passOn(Infinity), LINE_MS);
  }

  #passOn(length: number): void {
    clearTimeout(this.#lineTimer);
    this.#lineTimer = undefined;
    const text = stripVTControlCharacters(this.#unfinishedLine.slice(0, length));
    this.#unfinishedLine = this.#unfinishedLine.slice(length);
    this.showedLink ||= !this.#hasTimeout && /https?:\/\//.test(text);
    if (text.trim()) this.onText?.(text);
  }

  /** A pipe closes a moment before the exit status and the last of stderr arrive. */
  #afterExit(callback: () => void): void {
    const { child, stderr } = this.#command;
    const finish = (): void => {
      clearTimeout(timer);
      child.off('exit', check);
      stderr.off('close', check);
      if (!this.destroyed) callback();
    };
    const check = (): void => {
      if ((child.exitCode ?? child.signalCode) !== null && stderr.closed) finish();
    };
    const timer = setTimeout(finish, GRACE_MS);
    child.on('exit', check);
    stderr.on('close', check);
    check();
  }

  #endReading(): void {
    const { exitCode, signalCode } = this.#command.child;
    if (exitCode || signalCode || (!this.#hasSpoken && this.diagnostics)) this.#fail('closed its output');
    else this.push(null);
  }

  #fail(ifStillRunning: string): void {
    const { exitCode, signalCode } = this.#command.child;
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
    this.#command.stdout.resume();
  }

  override _write(chunk: Buffer, _encoding: string, callback: (error?: Error | null) => void): void {
    this.#command.stdin.write(chunk, (error) => {
      if (!error) callback();
      // EPIPE says nothing of the cause.
      else this.#afterExit(() => this.#fail('closed its input'));
    });
  }

  override _final(callback: () => void): void {
    this.#command.stdin.end();
    callback();
  }

  override _destroy(error: Error | null, callback: (error: Error | null) => void): void {
    clearTimeout(this.#lineTimer);
    this.#command.end();
    callback(error);
  }
}
