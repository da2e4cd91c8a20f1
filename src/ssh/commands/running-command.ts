import { ignore } from '../../core/callback.js';
import { currentContext } from '../../core/context.js';
import {
  asError,
  hostError,
  type Reason,
  restate,
  type TunnelError,
  type TunnelErrorOptions,
} from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import { afterRunTime, type Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';
import type { Channel } from '../channels/channel.js';
import type { RemoteCommand } from '../types.js';
import { Input } from './input.js';
import { checkSignalName, type Command } from './options.js';
import { Output, READ_AHEAD_BYTES } from './output.js';

/** How long a command whose stdout was destroyed has to obey SIGTERM, before its channel is closed. */
const STOP_MS = 2000;

type Exit = Awaited<RemoteCommand['exited']>;

/**
 * One command on a session's channel. Its output is whole only if the host gives an exit status and then closes the
 * channel, so the streams end no sooner. The command may have run, so no error is retryable.
 */
export class RunningCommand {
  readonly stdin: Input;
  readonly stdout: Output;
  readonly stderr: Output;
  /** Resolves when the host has accepted the command, and rejects as `exited` does before that. */
  readonly started: Promise<unknown>;
  readonly exited: Promise<Exit>;
  readonly #channel: Channel;
  /** Its events run in the AsyncLocalStorage context of whoever asked for it. */
  readonly #caller = currentContext();
  readonly #signalsSent = new Set<string>();
  /** Set until `exited` is settled. */
  #reject: ((error: Error) => void) | undefined;
  #cancelStop: Cancel | undefined;
  /** The host has ended it with no exit status, as some devices end every command. Its output may well be whole. */
  #lacksStatus = false;

  constructor(channel: Channel, command: Command) {
    this.#channel = channel;
    const consumed = (bytes: number): void => channel.consumed(bytes);
    this.stdin = new Input(channel, {
      guard: (work) => this.#guard(work),
      cut: (cause) => {
        const error = this.error('closed', 'stdin was destroyed before its end', {
          cause: cause ?? undefined,
        });
        this.fail(error);
        return error;
      },
    });
    this.stdout = new Output({
      consumed,
      // Its reader may be about to take stderr too.
      firstRead: () => void setImmediate(() => this.#dropStderrIfInTheWay()),
      destroyed: () => this.#stop(),
    });
    this.stderr = new Output({ consumed });

    let accept = ignore;
    const accepted = new Promise<void>((resolve) => (accept = resolve));
    const { signal, timeoutMs, askedAt } = command;
    this.exited = boundedWait({
      signal,
      timeoutMs: timeoutMs && Math.max(1, askedAt + timeoutMs - performance.now()),
      late: (ms) => this.error('timeout', `the command did not end within ${formatMs(timeoutMs ?? ms)}`),
      start: (resolve, reject) => this.#run(command, accept, resolve, reject),
    });
    this.started = Promise.race([accepted, this.exited]);
    this.exited.catch((error: unknown) => this.#cutStreams(asError(error)));
  }

  kill(signal: unknown = 'SIGTERM'): void {
    const name = checkSignalName(signal);
    if (!this.#reject) return;
    this.#channel.requests.signal(name);
    // The host closes the channel only after the last output, which a full window would keep back.
    if (this.#signalsSent.has(name)) return;
    this.#signalsSent.add(name);
    for (const output of [this.stdout, this.stderr]) output.readFurtherAhead();
  }

  /** Gives the command up, unless it has ended. */
  fail(error: Error): void {
    this.#reject?.(error);
  }

  error(reason: Reason, message: string, options?: TunnelErrorOptions): TunnelError {
    return hostError(this.#channel.settings, reason, message, {
      phase: 'stream',
      retryable: false,
      ...options,
    });
  }

  #run(
    { line, timeoutMs }: Command,
    accept: () => void,
    resolve: (exit: Exit) => void,
    reject: (error: Error) => void,
  ): Cancel {
    const channel = this.#channel;
    const { requests } = channel;
    const failToStart = (reason: Reason, message: string): void =>
      reject(
        this.error(reason, message, {
          phase: 'channel',
          option: reason === 'config' ? 'command' : undefined,
        }),
      );
    if (Buffer.byteLength(line) > requests.maxCommandBytes) {
      const limit = `the ${requests.maxCommandBytes} bytes that this host takes`;
      failToStart('config', `command is longer than ${limit}. Pass a script as stdin`);
      return () => channel.abort();
    }

    this.#reject = reject;
    const { dialMs } = channel.settings.deadlines;
    const unanswered = (): void =>
      failToStart('timeout', `the command did not start within ${formatMs(dialMs)}`);
    const cancelStart = timeoutMs === undefined ? afterRunTime(dialMs, unanswered) : ignore;
    let exit: Exit | undefined;
    let whole = false;

    channel.onOutput((name, chunk) => {
      this.#guard(() => this[name].receive(chunk));
      if (name === 'stderr') this.#dropStderrIfInTheWay();
    });
    requests.onExit((exitCode, signal) => (exit = { exitCode, signal }));
    channel.onEnd((cause) => {
      if (!this.#reject) return;
      if (cause) reject(restate(cause, cause.message, { retryable: false }));
      else if (exit) {
        whole = true;
        resolve(exit);
        this.#guard(() => this.#endStreams());
      } else {
        const message = 'the host closed the channel and gave no exit status, so the output may be cut';
        this.#lacksStatus = true;
        reject(this.error('lost', message));
      }
    });
    requests.exec(line, (refused) => {
      cancelStart();
      if (refused) failToStart('target-prohibited', 'it refused to run the command');
      else accept();
    });
    return () => {
      this.#reject = undefined;
      cancelStart();
      this.#cancelStop?.();
      if (whole) return;
      if (!channel.gone) requests.signal('TERM');
      channel.abort();
    };
  }

  #endStreams(): void {
    this.stdout.complete();
    this.stderr.complete();
    // `spawn` may have resolved in this very tick, and its caller may yet end stdin.
    setImmediate(() => {
      const message = 'the command ended before it took all of its stdin';
      const unsent = this.stdin.writableLength > 0;
      this.stdin.destroy(unsent ? this.error('lost', message, { code: 'EPIPE' }) : undefined);
    });
  }

  #cutStreams(error: Error): void {
    // `spawn` may have resolved in this very tick, and its caller has yet to listen.
    setImmediate(() => {
      this.stdin.destroy(error);
      for (const output of [this.stdout, this.stderr]) {
        if (this.#lacksStatus) output.failWhenRead(error);
        else output.destroy(error);
      }
    });
  }

  /** Nobody wants the rest of stdout. A local process would get SIGPIPE, which OpenSSH does not pass on. */
  #stop(): void {
    if (!this.#reject) return;
    this.kill();
    this.#cancelStop = afterRunTime(STOP_MS, () =>
      this.fail(this.error('closed', 'stdout was destroyed, and SIGTERM did not end the command')),
    );
  }

  /** The two share a window, so a stderr that nobody reads would stall the reader of stdout for ever. */
  #dropStderrIfInTheWay(): void {
    if (!this.#reject || !this.stderr.backedUp || this.stderr.claimed || !this.stdout.claimed) return;
    const message = `stderr was dropped, since more than ${READ_AHEAD_BYTES} bytes lay unread while stdout was read`;
    this.stderr.destroy(this.error('overloaded', message));
  }

  /** The owner's listeners run while the connection handles a packet, where a throw would take down the whole tunnel. */
  #guard(work: () => void): void {
    try {
      this.#caller.runInAsyncScope(work);
    } catch (thrown) {
      const error = asError(thrown);
      if (this.#reject) this.fail(error);
      else this.#cutStreams(error);
    }
  }
}
