import { ignore } from '../../core/callback.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import type { ByteStream, ByteSink } from '../../socket/byte-stream.js';
import type { RawChannel, SessionRequests } from '../connection.js';
import { type BulkMeter } from '../flow/bulk-meter.js';
import type { SendScheduler, Upload } from '../flow/send-scheduler.js';
import { type WindowLease } from '../flow/window-budget.js';
import type { HostSettings } from '../settings.js';
import type { SilenceDetector } from '../silence.js';
import type { PoolResources } from '../resources.js';
import type { WindowNudge } from '../flow/host-delay.js';
import { ReceiveBuffer, wipe } from '../flow/receive-buffer.js';
import type { WindowTuner } from '../flow/window-tuner.js';
import { ReceiveWindow } from '../flow/receive-window.js';

/** What a channel needs of its tunnel. */
export interface ChannelContext {
  settings: HostSettings;
  resources: PoolResources;
  scheduler: SendScheduler;
  /** Only for a host that delays small packets. */
  nudge: WindowNudge | undefined;
  silence: SilenceDetector;
  tuner: WindowTuner;
  meter: BulkMeter;
  /** Its `gone` or `holdsDrain` may have changed. */
  changed(channel: Channel): void;
  violated(message: string): void;
}

type State =
  | { name: 'open' }
  /** We closed it after writing. The host confirms that once it has passed all on, and drops the rest if the tunnel goes. */
  | { name: 'flushing' }
  | { name: 'gone'; error?: TunnelError };

type OutputName = 'stdout' | 'stderr';

const NO_SINK: ByteSink = {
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
  readonly #window: ReceiveWindow;
  readonly #unread = new ReceiveBuffer();
  #state: State = { name: 'open' };
  #sink = NO_SINK;
  #onOutput: ((name: OutputName, chunk: Buffer) => void) | undefined;
  #onHostClose: (() => void)[] | undefined;
  #wanted = true;
  #delivering = false;
  #eof: 'no' | 'received' | 'delivered' = 'no';
  #hasSent = false;
  #write: { rest: Buffer; done: () => void } | undefined;
  /** It has written since the host's EOF, and has not ended. */
  #uploadingHalfOpen = false;
  #ref = true;
  /** In both directions, since the meter last heard of its end. */
  #movedBytes = 0;
  #onEnd: ((error?: TunnelError) => void)[] = [];

  constructor(raw: RawChannel, lease: WindowLease, context: ChannelContext) {
    this.#raw = raw;
    this.#context = context;
    this.#window = new ReceiveWindow((bytes) => raw.grant(bytes), lease);
    raw.listen({
      data: (chunk) => (this.#onOutput ? this.#receiveOutput('stdout', chunk) : this.#receive(chunk)),
      extendedData: (chunk) => this.#receiveOutput('stderr', chunk),
      eof: () => {
        if (this.#state.name !== 'open') return;
        this.#eof = 'received';
        // Its reader may well dial the next socket before it closes this one.
        this.#countEnd();
        // Extended data is not bound to end with the main stream.
        if (!this.#onOutput) this.#window.end();
        this.#deliver();
      },
      room: () => context.scheduler.enqueue(this),
      close: () => {
        this.cut();
        this.#onHostClose?.splice(0).forEach((callback) => callback());
      },
    });
  }

  get settings(): HostSettings {
    return this.#context.settings;
  }

  get via(): string {
    return this.#context.settings.name;
  }

  get requests(): SessionRequests {
    return this.#raw;
  }

  get gone(): boolean {
    return this.#state.name === 'gone';
  }

  get holdsDrain(): boolean {
    return this.#ref && !this.gone;
  }

  /** Calls back when the channel is no longer open, whichever side ends it. An error means that it was cut. */
  onEnd(callback: (error?: TunnelError) => void): void {
    if (this.#state.name === 'open') this.#onEnd.push(callback);
    else callback();
  }

  attach(sink: ByteSink): void {
    this.#sink = sink;
  }

  /** Calls back when both sides have closed it. That may be long after our own close, and never if the tunnel is lost. */
  onHostClose(callback: () => void): void {
    (this.#onHostClose ??= []).push(callback);
  }

  /** For a command, in place of a sink. The callback copies each chunk, which takes up window until it is `consumed`. */
  onOutput(callback: (name: OutputName, chunk: Buffer) => void): void {
    this.#onOutput = callback;
  }

  consumed(bytes: number): void {
    this.#window.consumed(bytes);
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
    this.#hasSent = true;
    if (taken > 0) this.#context.silence.wrote();
    this.#uploadingHalfOpen = this.#eof !== 'no';
    this.#context.resources.traffic.bytesWritten += taken;
    this.#context.scheduler.sent(taken);
    this.#count(taken);
    if (taken === write.rest.length) {
      this.#write = undefined;
      write.done();
      return;
    }
    write.rest = write.rest.subarray(taken);
    if (taken > 0) this.#sink.progress();
    const { scheduler, nudge } = this.#context;
    // Otherwise the host's window is full, and `room` brings it back.
    if (taken === offered.length) scheduler.enqueue(this);
    else nudge?.blocked(scheduler.sentBytes);
  }

  end(done: () => void): void {
    if (this.#uploadingHalfOpen && this.#state.name === 'gone' && this.#state.error) {
      this.#failWrite();
      return;
    }
    this.#uploadingHalfOpen = false;
    if (this.#state.name === 'open') this.#raw.eof();
    done();
  }

  resume(): void {
    this.#wanted = true;
    this.#deliver();
  }

  confirmAlive(): boolean | Promise<boolean> {
    return this.#state.name === 'open' && this.#context.silence.confirm();
  }

  setRef(ref: boolean): void {
    this.#ref = ref;
    this.#context.changed(this);
  }

  close(): void {
    this.#close(this.#hasSent ? { name: 'flushing' } : { name: 'gone' });
  }

  /** Closes it with no regard for what was written. */
  abort(): void {
    this.#close({ name: 'gone' });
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

    if (error && this.#eof === 'no') this.#sink.fail(error);
    else if (writing) this.#failWrite();
    else if (error && this.#uploadingHalfOpen) this.#sink.failAfterEnd(error);
  }

  #close(state: State): void {
    this.#sink = NO_SINK;
    while (this.#unread.shift());
    this.#window.release();
    if (this.#state.name !== 'open') return;
    this.#raw.close();
    this.#leave(state);
  }

  #leave(state: State): void {
    this.#state = state;
    this.#write = undefined;
    this.#window.end();
    this.#countEnd();
    for (const callback of this.#onEnd.splice(0)) callback('error' in state ? state.error : undefined);
    this.#context.changed(this);
  }

  #count(bytes: number): void {
    this.#movedBytes += bytes;
    this.#context.meter.add(bytes);
  }

  #countEnd(): void {
    this.#context.meter.ended(this.#movedBytes);
    this.#movedBytes = 0;
  }

  #failWrite(): void {
    const message = 'the target closed the stream before it took all that was written';
    const error = this.#state.name === 'gone' ? this.#state.error : undefined;
    this.#sink.fail(error ?? hostError(this.settings, 'lost', message, { phase: 'stream' }));
  }

  #admit(chunk: Buffer): boolean {
    if (this.#state.name !== 'open') return false;
    if (!this.#window.received(chunk.length)) {
      this.#context.violated('the host sent more than its window allows');
      return false;
    }
    this.#context.resources.traffic.bytesRead += chunk.length;
    this.#context.tuner.received(this.#window, chunk.length);
    this.#count(chunk.length);
    return true;
  }

  #receiveOutput(name: OutputName, chunk: Buffer): void {
    if ((name === 'stderr' || this.#eof === 'no') && this.#admit(chunk)) {
      if (this.#onOutput) this.#onOutput(name, chunk);
      else this.consumed(chunk.length);
    }
    wipe(chunk);
  }

  #receive(chunk: Buffer): void {
    if (this.#eof !== 'no' || chunk.length === 0 || !this.#admit(chunk)) {
      wipe(chunk);
      return;
    }
    this.#unread.push(chunk, this.#context.tuner.receivedBytes);
    this.#deliver();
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
      this.#window.consumed(chunk.length);
    }
    this.#delivering = false;
    if (this.#eof === 'received' && this.#unread.empty) {
      this.#eof = 'delivered';
      this.#sink.eof();
    }
  }
}
