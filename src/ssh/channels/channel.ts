import { ignore } from '../../core/callback.js';
import { TunnelError } from '../../core/errors.js';

import type { ByteStream, ByteSink } from '../../socket/byte-stream.js';
import type { RawChannel } from '../connection.js';
import type { SendScheduler, Upload } from '../flow/send-scheduler.js';
import type { HostSettings } from '../settings.js';
import type { PoolResources } from '../resources.js';
import { ReceiveBuffer } from '../flow/receive-buffer.js';
import type { WindowTuner } from '../flow/window-tuner.js';
import { ReceiveWindow } from '../flow/receive-window.js';

/** What a channel needs of its tunnel. */
export interface ChannelContext {
  settings: HostSettings;
  resources: PoolResources;
  scheduler: SendScheduler;
  tuner: WindowTuner;
  /** Its `gone` or `holdsDrain` may have changed. */
  changed(channel: Channel): void;
  violated(message: string): void;
}

export interface CommandEvents {
  started(): void;
  refused(): void;
  stderr(chunk: Buffer): void;
  exit(code: number | null, signal: string | null): void;
  /** The host closed the channel, with all output delivered. */
  done(): void;
}

type State =
  | { name: 'open' }
  /** We closed it after an upload. sshd drops what it has not yet passed on if the tunnel closes first. */
  | { name: 'flushing' }
  | { name: 'gone'; error?: TunnelError };

export const NO_SINK: ByteSink = {
  data: () => true,
  eof: ignore,
  progress: ignore,
  failAfterEnd: ignore,
  fail: ignore,
};

/** One SSH channel, with flow control in both directions, and a cut that is told apart from an end. */
export class Channel implements ByteStream, Upload {
  readonly #raw: RawChannel;
  readonly #context: ChannelContext;
  readonly #window: ReceiveWindow | undefined;
  readonly #unread = new ReceiveBuffer();
  #state: State = { name: 'open' };
  #sink = NO_SINK;
  #command: CommandEvents | undefined;
  #wanted = true;
  #delivering = false;
  #eof: 'no' | 'received' | 'delivered' = 'no';
  #sent: 'nothing' | 'data' | 'data and eof' = 'nothing';
  #write: { rest: Buffer; done: () => void } | undefined;
  /** It has written since the host's EOF, and has not ended. */
  #uploadingHalfOpen = false;
  #ref = true;
  #onEnd: (() => void)[] = [];

  constructor(raw: RawChannel, context: ChannelContext) {
    this.#raw = raw;
    this.#context = context;
    this.#window = raw.grant && new ReceiveWindow(raw.grant, context.resources.windows);
    raw.listen({
      data: (chunk) => this.#receive(chunk),
      stderr: (chunk) => {
        if (!this.#admit(chunk)) return true;
        this.#command?.stderr(chunk);
        this.#window?.consumed(chunk.length);
        return true;
      },
      eof: () => {
        if (this.#state.name !== 'open') return;
        this.#eof = 'received';
        // A command's stderr is not bound to end with its stdout.
        if (!this.#command) this.#window?.release();
        this.#deliver();
      },
      exit: (code, signal) => this.#command?.exit(code, signal),
      room: () => context.scheduler.enqueue(this),
      close: () => this.cut(),
    });
  }

  get settings(): HostSettings {
    return this.#context.settings;
  }

  get via(): string {
    return this.#context.settings.name;
  }

  get gone(): boolean {
    return this.#state.name === 'gone';
  }

  get holdsDrain(): boolean {
    return this.#ref && !this.gone;
  }

  /** Calls back when the channel is no longer open, whichever side ends it. */
  onEnd(callback: () => void): void {
    if (this.#state.name === 'open') this.#onEnd.push(callback);
    else callback();
  }

  attach(sink: ByteSink): void {
    this.#sink = sink;
  }

  /** Starts a command on a session's channel. */
  run(command: string, events: CommandEvents): void {
    this.#command = events;
    this.#raw.run(command, (refused) => {
      if (this.#state.name !== 'open') return;
      if (refused) events.refused();
      else events.started();
    });
  }

  write(chunk: Buffer, done: () => void): void {
    if (this.#state.name !== 'open') {
      this.#failWrite();
      return;
    }
    this.#write = { rest: chunk, done };
    this.#context.scheduler.enqueue(this);
  }

  send(maxBytes: number): void {
    const write = this.#write;
    if (!write) return;
    const offered = write.rest.length > maxBytes ? write.rest.subarray(0, maxBytes) : write.rest;
    const taken = this.#raw.write(offered);
    this.#sent = 'data';
    this.#uploadingHalfOpen = this.#eof !== 'no';
    this.#context.resources.traffic.bytesWritten += taken;
    this.#context.scheduler.sent(taken);
    if (taken === write.rest.length) {
      this.#write = undefined;
      write.done();
      return;
    }
    write.rest = write.rest.subarray(taken);
    if (taken > 0) this.#sink.progress();
    // Otherwise the host's window is full, and `room` brings it back.
    if (taken === offered.length) this.#context.scheduler.enqueue(this);
  }

  end(done: () => void): void {
    if (this.#uploadingHalfOpen && this.#state.name === 'gone' && this.#state.error) {
      this.#failWrite();
      return;
    }
    this.#uploadingHalfOpen = false;
    if (this.#state.name === 'open') this.#raw.eof();
    if (this.#sent === 'data') this.#sent = 'data and eof';
    done();
  }

  resume(): void {
    this.#wanted = true;
    this.#deliver();
    if (!this.#window && this.#unread.empty && this.#state.name === 'open') this.#raw.resume();
  }

  setRef(ref: boolean): void {
    this.#ref = ref;
    this.#context.changed(this);
  }

  close(): void {
    this.#sink = NO_SINK;
    while (this.#unread.shift());
    if (this.#state.name !== 'open') return;
    const flushes = this.#sent === 'data and eof' && !this.#command;
    if (this.#command) this.#raw.terminate();
    this.#command = undefined;
    this.#raw.close();
    this.#leave(flushes ? { name: 'flushing' } : { name: 'gone' });
  }

  /** Closes it under its owner, who is told why. */
  evict(error: TunnelError): void {
    if (this.#state.name === 'open') this.#raw.close();
    this.cut(error);
  }

  /** The host closed the channel or, with an error, the tunnel is gone. */
  cut(error?: TunnelError): void {
    const before = this.#state.name;
    if (before === 'gone') return;
    const writing = this.#write !== undefined;
    this.#leave({ name: 'gone', error });
    if (before === 'flushing') return;

    if (error && (this.#eof === 'no' || this.#command)) this.#sink.fail(error);
    // A command may end without reading its input.
    else if (this.#command) this.#command.done();
    else if (writing) this.#failWrite();
    else if (error && this.#uploadingHalfOpen) this.#sink.failAfterEnd(error);
  }

  #leave(state: State): void {
    this.#state = state;
    this.#write = undefined;
    this.#window?.release();
    for (const callback of this.#onEnd.splice(0)) callback();
    this.#context.changed(this);
  }

  #failWrite(): void {
    const { label, name } = this.#context.settings;
    const message = `${label}: the target closed the stream before it took all that was written`;
    const error = this.#state.name === 'gone' ? this.#state.error : undefined;
    this.#sink.fail(error ?? new TunnelError('lost', message, { phase: 'stream', host: name }));
  }

  #admit(chunk: Buffer): boolean {
    if (this.#state.name !== 'open') return false;
    if (this.#window?.received(chunk.length) === false) {
      this.#context.violated('the host sent more than its window allows');
      return false;
    }
    this.#context.resources.traffic.bytesRead += chunk.length;
    this.#context.tuner.received(this.#window, chunk.length);
    return true;
  }

  #receive(chunk: Buffer): boolean {
    if (this.#eof !== 'no' || chunk.length === 0 || !this.#admit(chunk)) return true;
    this.#unread.push(chunk, this.#context.tuner.receivedBytes);
    this.#deliver();
    return this.#unread.empty;
  }

  #deliver(): void {
    if (this.#delivering) return;
    this.#delivering = true;
    while (this.#wanted) {
      const chunk = this.#unread.shift();
      if (!chunk) break;
      // Cleared first, since the sink may call `resume` before it returns.
      this.#wanted = false;
      if (this.#sink.data(chunk)) this.#wanted = true;
      this.#window?.consumed(chunk.length);
    }
    this.#delivering = false;
    if (this.#eof === 'received' && this.#unread.empty) {
      this.#eof = 'delivered';
      this.#sink.eof();
    }
  }
}
